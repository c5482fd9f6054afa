"""A real model calls a tool and uses its result, for each official client, behind a separate scheduler."""

import json

import agents
import anthropic
import openai
import pytest

from loadtest.servers import ROOT, scheduler, serve

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMED = {"name": "get_weather", "description": "Get the current weather in a city."}
FUNCTION = NAMED | {"parameters": SCHEMA}
WEATHER = "17 degrees and foggy"


@pytest.fixture(scope="module")
def gateway():
    flags = ["--chat-template", ROOT / "config/hermes.jinja", "--max-output-tokens", 64]
    with (
        scheduler("--model", MODEL, "--cache-tokens", 8192, env={"OMP_NUM_THREADS": "1"}) as engine,
        serve("--model", MODEL, "--scheduler", engine.address, *flags) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def client(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def assert_uses_result(answer):
    assert "17" in answer and "fog" in answer and "<" not in answer, answer


def test_start_up_names_the_call_format_and_the_tokenizer_path(gateway):
    gateway.wait_for_log("tool calls hermes, tokenizer fastokens", 30)
    assert "no tools" not in gateway.log()


def test_chat_completions(client):
    options = {"model": MODEL, "tools": [{"type": "function", "function": FUNCTION}], "temperature": 0}
    first = client.chat.completions.create(messages=[QUESTION], **options).choices[0]
    [call] = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    result = {"role": "tool", "tool_call_id": call.id, "content": WEATHER}
    chunks = client.chat.completions.create(
        messages=[QUESTION, first.message, result], stream=True, **options
    )
    assert_uses_result("".join(chunk.choices[0].delta.content or "" for chunk in chunks))


def test_responses(client):
    options = {"model": MODEL, "tools": [{"type": "function"} | FUNCTION], "temperature": 0}
    with client.responses.stream(input=[QUESTION], **options) as stream:
        [call] = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": WEATHER}
    assert_uses_result(client.responses.create(input=[QUESTION, call, result], **options).output_text)


def test_messages(gateway):
    tools = [NAMED | {"input_schema": SCHEMA}]
    options = {"model": MODEL, "tools": tools, "max_tokens": 64, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0) as client:
        with client.messages.stream(messages=[QUESTION], **options) as stream:
            first = stream.get_final_message()
        [call] = first.content
        assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})

        result = {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER}
        turns = [QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        assert_uses_result(client.messages.create(messages=turns, **options).content[0].text)


@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_agents_sdk(gateway, api):
    agents.set_tracing_disabled(True)  # it would upload each run
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return WEATHER

    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        greedy = agents.ModelSettings(temperature=0)
        agent = agents.Agent("weather", model=api(MODEL, client), tools=[get_weather], model_settings=greedy)
        run = await agents.Runner.run(agent, QUESTION["content"], max_turns=2)
    assert asked == ["Paris"]
    assert_uses_result(run.final_output)


def test_a_forced_call_is_made_where_the_model_would_chat(client):
    unit = {"type": "object", "properties": {"unit": {"enum": ["kelvin"]}}, "required": ["unit"]}
    reply = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "Tell me a joke."}],
        tools=[{"type": "function", "function": {"name": "set_unit", "parameters": unit}}],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
    )
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("set_unit", {"unit": "kelvin"})
