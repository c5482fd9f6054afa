"""Servers that many test modules share. A test that stops or starves one starts its own."""

import httpx
import openai
import pytest
from tokenizers import Tokenizer

from loadtest.servers import serve
from loadtest.v4_folder import v4_folder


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
