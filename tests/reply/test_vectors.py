import json
import random

import pytest
from deepseek_recipe import (
    ChatCompletionRequest,
    ChatCompletionResponse,
    ConversionOptions,
    InferenceChunk,
    InferenceFinishReason,
    ModelVersion,
    StreamProcessor,
    Tokenizer,
)

from gateway.reply.reader import Reader
from loadtest.v4_folder import v4_folder
from tests.reply.outcome import block, call, collect, new_parser, parameter, parse_every_way
from tests.reply.test_reader import encode, load, spelt
from tests.reply.vectors import CASES, is_cut_by_the_limit


def options(case):
    tools = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in case["tools"]}
    return {"in_reasoning": case["thinking"], "tools": tools}


def read(case, chunks):
    parser = new_parser(**options(case))
    reader = Reader(load("v4")[1], parser, stops=case.get("stop", ()))
    return collect([*map(reader.feed, chunks), reader.finish(not is_cut_by_the_limit(case))], parser)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_vector_reads_as_expected_under_every_split(case):
    ids = encode("v4", case["text"])
    outcome = read(case, [ids])
    calls = [{"name": name, "arguments": values} for name, values in outcome.calls]
    assert {"reasoning": outcome.reasoning, "content": outcome.content, "calls": calls} == case["expect"]
    assert not outcome.failed
    assert read(case, [[id] for id in ids]) == outcome
    for at in range(len(ids)):
        assert read(case, [ids[:at], ids[at:]]) == outcome
    if "stop" not in case:
        assert (
            parse_every_way(case["text"], by_model=not is_cut_by_the_limit(case), **options(case)) == outcome
        )


def read_by_recipe(tokenizer, ids, thinking):
    body = {
        "model": "default",
        "messages": [{"role": "user", "content": "Go."}],
        "tools": [{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}],
        "thinking": {"type": "enabled" if thinking else "disabled"},
    }
    conversion = ConversionOptions().with_model_alias("default", ModelVersion.DeepseekV4Pro)
    request = ChatCompletionRequest(body).convert(conversion)
    generator = ChatCompletionRequest.chunk_generator(request, "id", "default")
    processor = StreamProcessor(generator, request.parsing_options, tokenizer)
    response = ChatCompletionResponse("id", "default", 0, 0, 0)
    ending = InferenceChunk.finish(InferenceFinishReason.Stop)
    for chunk in (InferenceChunk.ready(), *(InferenceChunk.tokens([id]) for id in ids), ending):
        for written in processor.push(chunk):
            response.accumulate(written)
    message = json.loads(response.to_json())["choices"][0]["message"]
    functions = [each["function"] for each in message.get("tool_calls") or ()]
    calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
    return message.get("reasoning_content") or "", message["content"] or "", calls


def test_sound_replies_that_quote_marks_read_as_deepseeks_own_parser_reads_them():
    tokenizer, rng = Tokenizer.from_file(str(v4_folder() / "tokenizer.json")), random.Random(0)
    quotes = ["</think>", "<think>", "</｜DSML｜parameter>", block(call(parameter("a", "x"))), "｜DSML｜"]
    words = ["a < b", " 東京🙂", '"\\', "\nx", "</div>", "\t1"]

    def prose():
        pieces = rng.choices(
            [*map(spelt, quotes), *(encode("v4", word) for word in words)], k=rng.randrange(5)
        )
        return [id for piece in (encode("v4", "So"), *pieces, encode("v4", ".")) for id in piece]

    for _ in range(100):
        thinking = rng.random() < 0.5
        calls = [call(parameter("a", "|") + parameter("b", "[1, null]", "false"))] * rng.randrange(3)
        skeleton = "|</think>" * thinking + "|" + (block(*calls) if calls else "")
        ids = [id for part in skeleton.split("|")[1:] for id in prose() + encode("v4", part)]
        parser = new_parser(in_reasoning=thinking)
        reader = Reader(load("v4")[1], parser)
        ours = collect([reader.feed(ids), reader.finish(True)], parser)
        assert (ours.reasoning, ours.content, ours.calls) == read_by_recipe(tokenizer, ids, thinking)
        assert (len(ours.calls), ours.repairs) == (len(calls), [])
