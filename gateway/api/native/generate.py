"""`POST /generate`."""

from gateway.admission.token_ids import decoder_with_arrays
from gateway.api.native.request import GenerateRequest
from gateway.api.native.writer import GenerateWriter
from gateway.api.submitting import submit
from gateway.api.token_lists import is_batch, prompts_to_ids, read_request, rows_of
from gateway.generation.sending import GeneratedResponse
from gateway.http.exchange import Exchange, Response
from gateway.model import Model
from gateway.services import Services
from gateway.threads import by_size

DEFAULT_MAX_NEW_TOKENS = 128  # SGLang's
_decode = decoder_with_arrays(GenerateRequest, "input_ids")


async def generate(services: Services, model: Model, exchange: Exchange) -> Response:
    request = await read_request(_decode, exchange)
    prompts, field = request.prompts()
    rows, batch = rows_of(prompts, field), is_batch(prompts)
    encoded = await prompts_to_ids(services, model, exchange, rows)
    named = [(where, ids) for (where, _), ids in zip(rows, encoded, strict=True)]
    default_max_tokens = model.settings.max_output_tokens or DEFAULT_MAX_NEW_TOKENS
    requests = await by_size(
        len(exchange.body), lambda: request.generation_requests(named, batch, default_max_tokens)
    )
    generation = model.new_generation(exchange.key, requests)
    vocabulary = model.vocabulary if request.return_text_in_logprobs else None
    writer = GenerateWriter(generation, vocabulary, as_list=batch or len(generation.choices) > 1)
    await submit(services, exchange, generation)
    return GeneratedResponse(generation, writer, services.settings, stream=bool(request.stream))
