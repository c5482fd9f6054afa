"""What the endpoints of the three conversation APIs share."""

from functools import partial
from typing import TypeVar

from gateway.api.token_lists import ids_json
from gateway.conversation.request import ConversationRequest
from gateway.generation.generation import Generation, GenerationRequest
from gateway.generation.policy import strict_grammars
from gateway.history.compiler import Compiled
from gateway.http.exchange import BufferedResponse, Exchange, Response, to_json
from gateway.reply.parser import Parser
from gateway.services import Services
from gateway.threads import by_size
from scheduler_bridge.protocol import Constraint

R = TypeVar("R", bound=ConversationRequest)


async def compile_to_generate(services: Services, exchange: Exchange, kind: type[R]) -> Compiled[R]:
    if services.settings.request_log == "prompts":
        exchange.record.prompt = await services.compiler.text(kind, exchange.body)
    return await services.compiler.compile(
        kind,
        exchange.body,
        exchange.record,
        owner=exchange.key.name,
        limit=services.max_prompt_tokens,
        remember=True,
    )


async def compile_to_inspect(services: Services, exchange: Exchange, kind: type[R]) -> Compiled[R]:
    return await services.compiler.compile(
        kind,
        exchange.body,
        exchange.record,
        owner=exchange.key.name,
        limit=services.max_counted_tokens,
        remember=False,
    )


async def new_generation(services: Services, exchange: Exchange, compiled: Compiled[R]) -> Generation:
    template, setup, request = services.template, compiled.setup, compiled.request
    policy, fields = services.turn_policy, request.sampling()
    constraint = None
    if setup.is_constrained:
        constraint = await by_size(len(exchange.body), partial(template.constraint, setup))
    preferred: list[Constraint] = []
    # A grammar describes a reply from its start, so it cannot hold a continued message.
    if policy.holds_calls(setup, fields, services.fleet.info) and not compiled.continue_final:
        preferred = await by_size(len(exchange.body), partial(strict_grammars, template, setup))
    new_parser = partial(
        Parser,
        template.calls.scanner,
        {template.tool_name(tool): tool.parameters for tool in setup.tools},
        in_reasoning=compiled.in_reasoning,
        in_block=compiled.in_block,
        may_open_reasoning=template.name == "jinja",
        under_grammar=bool(constraint or preferred),
        answer_is_json=setup.reply_format is not None,
    )
    ask = GenerationRequest(
        ids=compiled.ids,
        fields=policy.sampling(fields, setup),
        field=request.items_field,
        constraint=constraint,
        preferred_constraints=preferred,
        turn=policy.rules(fields, continues_text=compiled.continue_final and not compiled.in_reasoning),
        in_reasoning=compiled.in_reasoning,
        new_parser=new_parser,
        label=request.rid,
        priority=request.priority,
        cache_salt=request.cache_salt,
        lineage=compiled.lineage,
    )
    return Generation(services, exchange, [ask])


async def render(kind: type[R], services: Services, exchange: Exchange) -> Response:
    """The ids come by the same way as those that a scheduler would get, resumed or not."""
    ids = (await compile_to_inspect(services, exchange, kind)).ids
    text = await services.compiler.text(kind, exchange.body)
    return BufferedResponse(
        await by_size(len(text), lambda: to_json({"prompt": text, "token_ids": ids_json(ids)}))
    )
