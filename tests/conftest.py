"""Servers that many test modules share. A test that stops or starves one starts its own."""

import subprocess
from types import SimpleNamespace

import httpx
import openai
import pytest
from tokenizers import Tokenizer

from loadtest.servers import ROOT, serve
from loadtest.v4_folder import v4_folder

RELEASE = "14ca351"


@pytest.fixture(scope="session")
def v4_gateway():
    """DeepSeek V4's tokenizer and template in front of `sim`, which answers at once with filler."""
    flags = ["--served-model-name", "deepseek-v4", "--max-output-tokens", 12]
    with serve("--model", v4_folder(), "--engine", "sim", *flags) as server:
        yield server


@pytest.fixture(scope="session")
def v4_http(v4_gateway):
    with httpx.Client(base_url=v4_gateway.url, timeout=120) as client:
        yield client


@pytest.fixture(scope="session")
def v4_openai(v4_gateway):
    with openai.OpenAI(base_url=f"{v4_gateway.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def v4_reference():
    return Tokenizer.from_file(str(v4_folder() / "tokenizer.json"))


@pytest.fixture(scope="session")
def released_tree(tmp_path_factory):
    """The released commit's source, to pass as `root` to `serve` or `scheduler`."""
    if subprocess.call(["git", "cat-file", "-e", RELEASE], cwd=ROOT, stderr=subprocess.DEVNULL):
        pytest.skip(f"the released commit {RELEASE} is not in this clone")
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@pytest.fixture(scope="module", params=["released gateway", "released scheduler"])
def trees(request, released_tree):
    """The `root` of a gateway and of a scheduler, of which one is released and the other is today's."""
    if request.param == "released gateway":
        return SimpleNamespace(gateway=released_tree, scheduler=ROOT)
    return SimpleNamespace(gateway=ROOT, scheduler=released_tree)
