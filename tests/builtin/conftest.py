import pytest

from loadtest.prefill.seeded import TINY, seeded_v4
from tests.builtin.harness import DEVICE, VOCAB_SIZE, running, save, tiny_model


@pytest.fixture(scope="session")
def llama():
    return tiny_model("llama")


@pytest.fixture(scope="session")
def llama_folder(llama, tmp_path_factory):
    return save(llama, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def v4():
    return seeded_v4(TINY | {"vocab_size": VOCAB_SIZE}).to(DEVICE)


@pytest.fixture(scope="session")
def v4_folder(v4, tmp_path_factory):
    return save(v4, tmp_path_factory.mktemp("v4"))


@pytest.fixture(scope="module")
def client(llama_folder):
    with running(llama_folder) as client:
        yield client
