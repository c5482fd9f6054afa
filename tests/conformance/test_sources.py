"""Every name that an adapter takes from its engine, looked up in the source of the engine's newest wheel."""

import ast
import asyncio
import re
import subprocess
import sys
import tomllib

import pytest

from loadtest.servers import ROOT
from loadtest.v4_folder import v4_folder
from scheduler_bridge.engines.embedded.warm_up import own_request
from scheduler_bridge.engines.sglang import launch as sglang_launch
from scheduler_bridge.engines.sglang import requests as sglang
from scheduler_bridge.engines.vllm import launch as vllm_launch
from scheduler_bridge.engines.vllm import requests as vllm
from scheduler_bridge.engines.vllm.attached import completion_body
from scheduler_bridge.model_files import fetch
from scheduler_bridge.protocol import Constraint, Reasoning, Sampling
from scheduler_bridge.settings import SchedulerSettings
from tests.conformance.deployment import CHECKS_SOURCES
from tests.conformance.sources import Source

pytestmark = pytest.mark.skipif(not CHECKS_SOURCES, reason="run scripts/test-engines sources")

BRIDGE = ROOT / "scheduler_bridge"
NAME_ERRORS = re.compile(
    r"error\[(\w+-import|\w+-attribute|unknown-argument|missing-argument|too-many-\S+)\]"
)
STOPS = frozenset({1})
# Between them, these leave no optional field out.
STARTS = [
    own_request(
        [5, 6],
        Sampling(1, seed=1, logit_bias={1: 1}, top_logprobs=1, logprob_ids=(1,), prompt_logprobs_from=first),
        constraint=Constraint(kind, "{}"),
        reasoning=Reasoning(1, 1),
    )
    for kind, first in (("json_schema", None), ("structural_tag", 1))
]


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def source(request):
    return Source(request.param)


def adapter(source):
    return sorted((BRIDGE / "engines" / source.engine).glob("*.py"))


def nodes(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


def name_errors(source, *paths):
    """What a type checker cannot find, with the engine's source on its path."""
    command = [sys.executable, "-m", "ty", "check", "--output-format=concise", "--python", sys.prefix]
    result = subprocess.run(
        [*command, "--extra-search-path", source.root, *paths], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode in (0, 1), result.stderr
    return [line for line in result.stdout.splitlines() if NAME_ERRORS.search(line)]


def test_imports_attributes_and_arguments_exist(source):
    assert name_errors(source, *adapter(source)) == [], source.version


def test_an_attribute_that_an_engine_has_moved_is_found(source, tmp_path):
    module, name, attribute = {
        "sglang": ("sglang.srt.managers.tokenizer_manager", "TokenizerManager", "async_generate"),
        "vllm": ("vllm.v1.metrics.stats", "IterationStats", "num_preempted_reqs"),
    }[source.engine]
    (stale := tmp_path / "stale.py").write_text(
        f"from {module} import {name}\ndef read(it: {name}): return it.{attribute}"
    )
    [error] = name_errors(source, stale)
    assert attribute in error


def test_keys_and_attributes_of_untyped_values_are_still_words_of_the_source(source):
    used, ours = set(), {*dir(asyncio.AbstractEventLoop), "<think>"}
    for node in nodes(adapter(source)):
        match node:
            case (
                ast.Subscript(slice=ast.Constant(value=str(name)))
                | ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant(value=str(name)), *_])
                | ast.Attribute(attr=name)
            ):
                used.add(name)
    for node in nodes(BRIDGE.rglob("*.py")):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(attr=name, ctx=ast.Store())
            ):
                ours.add(name)
    assert used - ours - source.words == set(), source.version


def test_routes_metrics_and_variables_exist(source):
    pattern = re.compile(r"(/[a-z_/1]+)(?:\?.*)?|(\w+:\w+?)(?:_total|_count)?|((?:SGLANG|VLLM)_\w+).*")
    texts = [node.value for node in nodes(adapter(source)) if isinstance(node, ast.Constant)]
    matches = [pattern.fullmatch(text) for text in texts if isinstance(text, str)]
    names = {match[match.lastindex] for match in matches if match}
    assert len(names) > 5
    assert [name for name in names if not source.has_text(name)] == [], source.version


def test_each_field_of_a_request_is_one_that_the_engine_declares(source):
    for start in STARTS:
        if source.engine == "sglang":
            body = sglang.generate_arguments(start.request, STOPS, 1)
            declared = [
                (body, source.parameters("srt/entrypoints/engine.py", "async_generate")),
                (body, source.fields("srt/managers/io_struct.py", "GenerateReqInput")),
                (body["sampling_params"], source.fields("srt/sampling/sampling_params.py", "SamplingParams")),
            ]
        else:
            structured = vllm.structured_arguments(start.request.constraint)
            declared = [
                (
                    vllm.generate_arguments(start.request),
                    source.parameters("v1/engine/async_llm.py", "generate"),
                ),
                (
                    vllm.sampling_arguments(start, STOPS, 1),
                    source.fields("sampling_params.py", "SamplingParams"),
                ),
                (structured, source.fields("sampling_params.py", "StructuredOutputsParams")),
                (completion_body(start, STOPS, 1), source.fields("**/completion/protocol.py")),
            ]
        assert [name for sent, known in declared for name in sent if name not in known] == [], source.version


def test_each_flag_that_is_added_or_shipped_exists(source):
    sizes = {"context_length": 64, "chunked_prefill_size": 8, "cuda_graph_prefill_max_context": 64}
    settings = SchedulerSettings(
        model="m", revision="r", dtype="float32", cuda_graph_max_bs_prefill=8, **sizes
    )
    files = fetch(str(v4_folder()))
    if source.engine == "sglang":
        added = sglang_launch.arguments(settings, files, {})
        read = [
            *sglang_launch.SERVER_OPTIONS,
            *sglang_launch.GRAPH_BLOCKERS,
            *sglang_launch.SIZES_WITHOUT_GRAPHS,
        ]
        known = source.fields("srt/arg_groups/fields/*.py") | {"tp"}  # short for --tp-size
    else:
        added, read = vllm_launch.arguments(settings, files, {}, on_cpu=False), []
        known = source.fields("engine/arg_utils.py") | source.fields("config/attention.py")
        known |= {"headless"} & source.words  # added to the parser by hand
    shipped = [
        option
        for path in ROOT.glob(f"config/*/{source.engine}-*.toml")
        for word in tomllib.loads(path.read_text())["engine_args"]
        if word.startswith("--")
        for option in word[2:].replace("-", "_").split(".")
    ]
    assert shipped
    assert {*(argument.option for argument in added), *read, *shipped} - known == set(), source.version
