"""Bodies that cost the gateway as much as a body can: past each limit, and just within it.

`python -m loadtest.costs` measures them, and the tests check the status of each.
"""

from collections.abc import Callable
from typing import NamedTuple

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
RESPONSES = "/v1/responses"
HELLO = '{"role":"user","content":"Hello"}'
LONG_INTEGER, SLOW_FLOAT = "9" * 4299, "1.2345e-300"


class CostlyBody(NamedTuple):
    path: str
    write: Callable[[], str]
    status: int = 200
    names: str = ""  # words of the refusal


def repeated(json: str, count: int) -> str:
    return f"[{','.join([json] * count)}]"


def numbered(template: str, count: int) -> str:
    return ",".join([template.replace("#", str(number)) for number in range(count)])


def members(count: int, quote: str = '"') -> str:
    return "{" + numbered(f"{quote}#{quote}:1", count) + "}"


def chat(messages: str = HELLO, options: str = "") -> str:
    return f'{{"model":"m","max_tokens":1,{options}"messages":[{messages}]}}'


def with_tools(schema: str, count: int = 1) -> str:
    tool = f'{{"type":"function","function":{{"name":"t#","parameters":{schema}}}}}'
    return chat(options=f'"tools":[{numbered(tool, count)}],')


def repeating(options: str) -> str:
    """A response repeats its request's options, twice if it is streamed, and is stored with them."""
    return f'{{"input":"Hello","max_output_tokens":1,"stream":true,{options}}}'


def with_calls(arguments: str, count: int) -> str:
    call = f'{{"id":"c#","function":{{"name":"t","arguments":"{arguments}"}}}}'
    turn = f'{{"role":"assistant","tool_calls":[{call}]}},{HELLO}'
    return chat(f"{HELLO},{numbered(turn, count)}")


def with_text(text: str) -> str:
    return chat(f'{{"role":"user","content":"{text}"}}')


def enum(value: str, count: int) -> str:
    return f'{{"enum":{repeated(value, count)}}}'


def batch(params: Callable[[int], str]) -> str:
    each = ",".join([f'{{"max_new_tokens":1,{params(number)}}}' for number in range(1024)])
    return f'{{"input_ids":{repeated("[5]", 1024)},"sampling_params":[{each}]}}'


def stops(number: int) -> str:
    return '"stop":[' + ",".join([f'"{chr(0x4E00 + 16 * number + at)}"' for at in range(32)]) + "]"


TOO_LONG = 400, "prompt is too long"
BODIES = {
    "logit_bias with 2.4 million keys": CostlyBody(
        COMPLETIONS, lambda: f'{{"prompt":"a","logit_bias":{members(2_400_000)}}}', 413, "logit_bias"
    ),
    "logit_bias with 99,000 keys": CostlyBody(
        CHAT, lambda: chat(options=f'"logit_bias":{members(99_000)},'), 400, "logit_bias"
    ),
    "490,000 keys in a refused option": CostlyBody(
        CHAT, lambda: chat(options=f'"guided_json":{members(490_000)},'), 413, "guided_json"
    ),
    "490,000 keys in a message": CostlyBody(
        CHAT, lambda: chat(f'{{"role":"assistant","reasoning":{members(490_000)}}}'), 413, "messages[0]"
    ),
    "7,700 integers of 4,299 digits in a schema": CostlyBody(
        CHAT, lambda: with_tools(enum(LONG_INTEGER, 7700)), 413, "tools: more than 500000 digits"
    ),
    "7,500 such integers, one in each tool": CostlyBody(
        CHAT, lambda: with_tools(enum(LONG_INTEGER, 1), 7500), 413, "tools: more than 500000 digits"
    ),
    "116 such integers in two schemas": CostlyBody(CHAT, lambda: with_tools(enum(LONG_INTEGER, 58), 2)),
    "490,000 floats in a schema": CostlyBody(
        CHAT, lambda: with_tools(enum("1.5", 490_000)), 413, "tools: more than"
    ),
    "200,000 floats in a schema": CostlyBody(
        CHAT, lambda: with_tools(enum("1.5", 200_000)), 413, "tools[0].function.parameters"
    ),
    "24,900 floats in a schema": CostlyBody(CHAT, lambda: with_tools(enum(SLOW_FLOAT, 24_900))),
    "100,000 tools": CostlyBody(CHAT, lambda: with_tools("null", 100_000), 400, "at most 16384"),
    "16,384 tools": CostlyBody(CHAT, lambda: with_tools('{"type":"object"}', 16_384)),
    "80,000 hosted tools, repeated": CostlyBody(
        RESPONSES, lambda: repeating('"tools":' + repeated('{"type":"x"}', 80_000))
    ),
    "a tool of 80,000 unknown keys, repeated": CostlyBody(
        RESPONSES, lambda: repeating(f'"tools":[{{"name":"t",{members(80_000)[1:]}]')
    ),
    "40 MB in a tool's unknown field": CostlyBody(
        RESPONSES, lambda: repeating(f'"tools":[{{"name":"t","x":"{"a" * 40_000_000}"}}]')
    ),
    "4.6 million lone surrogates": CostlyBody(CHAT, lambda: with_text("\\ud800 " * 4_600_000), *TOO_LONG),
    "30 MB of text, with one emoji": CostlyBody(
        CHAT, lambda: with_text("word " * 6_000_000 + "😀"), *TOO_LONG
    ),
    "30 MB of escapes": CostlyBody(CHAT, lambda: with_text('a\\n\\"' * 6_000_000), *TOO_LONG),
    "240,000 messages": CostlyBody(CHAT, lambda: chat(repeated(HELLO, 240_000)[1:-1])),
    "11 past calls of 240,000 keys": CostlyBody(
        CHAT, lambda: with_calls(members(240_000, '\\"'), 11), *TOO_LONG
    ),
    "110 past calls of 24,000 keys": CostlyBody(
        CHAT, lambda: with_calls(members(24_000, '\\"'), 110), 413, "arguments in calls"
    ),
    "80 past calls of 12,000 empty lists": CostlyBody(
        CHAT, lambda: with_calls('{\\"a\\":' + repeated("[]", 12_000) + "}", 80)
    ),
    "a batch of 1,024, each with 32 stops": CostlyBody(GENERATE, lambda: batch(stops)),
    "a batch of 1,024, each with 1,024 biases": CostlyBody(
        GENERATE, lambda: batch(lambda _: f'"logit_bias":{members(1024)}'), 413, "sampling_params"
    ),
    "a batch of 1,024, each with 90 biases": CostlyBody(
        GENERATE, lambda: batch(lambda _: f'"logit_bias":{members(90)}')
    ),
    "2.4 million ids, and then -1": CostlyBody(
        GENERATE, lambda: f'{{"input_ids":[{"12345," * 2_400_000}-1]}}', 400, "input_ids[2400000] is -1"
    ),
    "2.4 million ids, and then a list": CostlyBody(
        GENERATE, lambda: f'{{"input_ids":[[1],{"7," * 2_400_000}[1]]}}', 400, "input_ids: send one list"
    ),
    "2.4 million prompts": CostlyBody(
        COMPLETIONS, lambda: '{"prompt":' + repeated('"ab"', 2_400_000) + "}", 413, "prompt"
    ),
    "/detokenize of 2.4 million ids": CostlyBody(
        "/detokenize", lambda: f'{{"tokens":{repeated("2058", 2_400_000)}}}'
    ),
    "/detokenize of 2.4 million long tokens": CostlyBody(
        "/detokenize",
        lambda: f'{{"skip_special_tokens":false,"tokens":{repeated("128000", 2_400_000)}}}',
        400,
        "tokens: spells more than",
    ),
    "a /tokenize batch of 30 million tokens": CostlyBody(
        "/tokenize", lambda: '{"prompt":' + repeated('"' + "1a" * 500_000 + '"', 30) + "}", *TOO_LONG
    ),
}
