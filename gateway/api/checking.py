"""A conversation's prompt and options to a generation that a scheduler can safely take."""

from functools import partial

from gateway.generation.generation import Generation, GenerationRequest
from gateway.generation.policy import strict_grammars
from gateway.history.reading import R
from gateway.http.exchange import Exchange
from gateway.model import Model
from gateway.preprocess.tokenize import TokenizedPrompt
from gateway.reply.marks import DSML
from gateway.reply.parser import Parser
from gateway.threads import by_size
from scheduler_bridge.protocol import Constraint


async def check(
    model: Model, exchange: Exchange, prompt: TokenizedPrompt[R], *, forbids_calls: bool
) -> Generation:
    """Settles the sampling, the grammar, and how the reply will be read. Raises for what cannot be served."""
    template, setup, request = model.template, prompt.setup, prompt.request
    policy, fields = model.turn_policy, request.sampling()
    ending, continue_final = prompt.notes.ending, prompt.notes.continue_final
    constraint = None
    if setup.is_constrained:
        constraint = await by_size(len(exchange.body), partial(template.constraint, setup))
    preferred: list[Constraint] = []
    forbidden_id = None
    if forbids_calls and not constraint:
        forbidden_id = model.vocabulary.mark_ids[DSML]
    # A grammar describes a reply from its start, so it cannot hold a continued message.
    elif policy.holds_calls(setup, fields, model.fleet.info) and not continue_final:
        preferred = await by_size(len(exchange.body), partial(strict_grammars, template, setup))
    new_parser = partial(
        Parser,
        template.calls.scanner,
        {template.tool_name(tool): tool.parameters for tool in setup.tools},
        in_reasoning=ending.in_reasoning,
        in_block=ending.in_block,
        may_open_reasoning=template.may_open_reasoning,
        under_grammar=bool(constraint or preferred),
        answer_is_json=setup.reply_format is not None,
    )
    asked = GenerationRequest(
        ids=prompt.ids,
        fields=policy.sampling(fields, setup),
        field=request.items_field,
        constraint=constraint,
        preferred_constraints=preferred,
        forbidden_id=forbidden_id,
        turn=policy.rules(fields, continues_text=continue_final and not ending.in_reasoning),
        in_reasoning=ending.in_reasoning,
        new_parser=new_parser,
        label=request.rid,
        priority=request.priority,
        cache_salt=request.cache_salt,
        buffer_number=prompt.buffer_number,
        streamed=bool(request.stream),
        images=prompt.images,
    )
    return model.new_generation(exchange.key, [asked])
