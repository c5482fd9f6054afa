"""A small real model, which knows nothing of DSML, keeps each API's promises about its reply."""

import json

import anthropic
import jsonschema
import openai
import pytest

from loadtest.servers import serve

pytest.importorskip("xgrammar")

QUESTION = [{"role": "user", "content": "Is Oslo cold in winter?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "cold": {"type": "boolean"}},
    "required": ["city", "cold"],
    "additionalProperties": False,
}
FORMAT = {"name": "report", "schema": SCHEMA}
LIMIT = 400  # this vocabulary spells DSML nearly byte by byte


@pytest.fixture(scope="module")
def url():
    with serve("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", env={"OMP_NUM_THREADS": "1"}) as server:
        yield server.url


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_chat_reply_fits_its_schema(client):
    asked = {"type": "json_schema", "json_schema": FORMAT}
    reply = client.chat.completions.create(
        model="m", messages=QUESTION, max_tokens=LIMIT, temperature=0, response_format=asked
    )
    jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)


def test_responses_reply_fits_its_schema(client):
    text = {"format": {"type": "json_schema", **FORMAT}}
    response = client.responses.create(
        model="m", input=QUESTION, max_output_tokens=LIMIT, temperature=0, text=text
    )
    jsonschema.validate(json.loads(response.output_text), SCHEMA)


def test_messages_named_call_fits_its_schema(url):
    message = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages.create(
        model="m",
        messages=QUESTION,
        max_tokens=LIMIT,
        tools=[{"name": "report", "input_schema": SCHEMA}],
        tool_choice={"type": "tool", "name": "report", "disable_parallel_tool_use": True},
        extra_body={"temperature": 0},
    )
    (call,) = message.content
    assert message.stop_reason == "tool_use"
    jsonschema.validate(call.input, SCHEMA)


def test_schema_that_does_not_compile_is_a_400_before_the_stream_opens(client):
    text = {"format": {"type": "json_schema", "name": "x", "schema": {"type": "colour"}}}
    with pytest.raises(openai.BadRequestError):
        client.responses.create(model="m", input=QUESTION, text=text, stream=True)
