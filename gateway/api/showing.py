"""The `/render` routes, which show a body's prompt and generate nothing."""

from gateway.api.pipeline import prompt_ids, prompt_text
from gateway.api.token_lists import ids_json
from gateway.history.reading import R
from gateway.http.exchange import Exchange, JsonResponse, Response, to_json
from gateway.model import Model
from gateway.services import Services
from gateway.threads import by_size


async def show_prompt(kind: type[R], services: Services, model: Model, exchange: Exchange) -> Response:
    ids, text = await prompt_ids(model, exchange, kind), await prompt_text(model, exchange, kind)
    return JsonResponse(
        await by_size(len(text), lambda: to_json({"prompt": text, "token_ids": ids_json(ids)}))
    )
