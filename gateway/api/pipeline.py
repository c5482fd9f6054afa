"""The way of a request on the three conversation APIs, from its body to a scheduler. Start reading here."""

from functools import partial

from gateway.api.checking import check
from gateway.api.submitting import submit
from gateway.generation.choice import Choice
from gateway.generation.generation import Generation
from gateway.history.cache import CachedRequest, HistoryCache
from gateway.history.reading import R
from gateway.http.exchange import Exchange
from gateway.model import Model
from gateway.preprocess.images import place_images
from gateway.preprocess.parse import parse
from gateway.preprocess.render import render, render_plainly
from gateway.preprocess.resume import remember, resume
from gateway.preprocess.tokenize import TokenizedPrompt, tokenize
from gateway.services import Services
from gateway.threads import by_size
from gateway.tokens.segments import Segments
from scheduler_bridge.images.stand_ins import as_model_ids
from scheduler_bridge.protocol import Ids


async def generate(
    services: Services,
    model: Model,
    exchange: Exchange,
    kind: type[R],
    *,
    max_prompt_tokens: int | None = None,
    forbids_calls: bool = False,
) -> tuple[TokenizedPrompt[R], Generation]:
    """Returns once a scheduler has accepted the request. `kind` is the API's type of request."""
    body, record = exchange.body, exchange.record
    preprocessor, limit = model.preprocessor, max_prompt_tokens or model.limits.max_prompt_tokens
    if services.settings.request_log == "prompts":
        record.prompt = await prompt_text(model, exchange, kind)

    lookup = resume(preprocessor, kind, body, exchange.key.name)
    parsed = await parse(preprocessor, kind, body, lookup)
    rendering = render(preprocessor, parsed)
    prompt = await tokenize(preprocessor, rendering, record, limit, exchange.key.name)
    if lookup:  # caching is deferred, so that it overlaps the wait for the scheduler
        exchange.defer(partial(remember, preprocessor, prompt, record))
    generation = await check(model, exchange, prompt, forbids_calls=forbids_calls)
    await submit(services, exchange, generation)
    if prompt.cached and len(generation.choices) == 1:
        exchange.at_end(partial(_remember_reply, preprocessor.history, prompt.cached, generation.choices[0]))
    return prompt, generation


def _remember_reply(history: HistoryCache, cached: CachedRequest, choice: Choice) -> None:
    """The next turn is compared with it. No step has read the last id, so no engine has cached that."""
    if choice.finish and len(choice.ids) > 1:
        history.add_reply(cached, choice.ids[:-1])


async def prompt_ids(model: Model, exchange: Exchange, kind: type[R]) -> Ids:
    """The same ids, for a route that only counts or shows them."""
    preprocessor, limit = model.preprocessor, model.limits.max_counted_tokens
    lookup = resume(preprocessor, kind, exchange.body, exchange.key.name)
    parsed = await parse(preprocessor, kind, exchange.body, lookup)
    rendering = render(preprocessor, parsed)
    prompt = await tokenize(preprocessor, rendering, exchange.record, limit, exchange.key.name)
    if prompt.images and preprocessor.images:
        return as_model_ids(prompt.ids, preprocessor.images.vision.token_id)
    return prompt.ids


async def prompt_text(model: Model, exchange: Exchange, kind: type[R]) -> str:
    body = exchange.body
    parsed, prompt = await by_size(len(body), partial(render_plainly, model.preprocessor, kind, body))
    if not parsed.request.images.has_marks:
        return await by_size(len(body), prompt.text)
    assert isinstance(prompt.content, Segments)
    placed = await place_images(model.preprocessor, parsed, prompt.content, exchange.key.name)
    return await by_size(len(body), placed.segments.text)
