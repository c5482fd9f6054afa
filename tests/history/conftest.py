import pytest

from gateway.tokens.encoder import Encoder
from tests.history.support import FILES, NO_SHADOW


@pytest.fixture(scope="session")
def encoder():
    return Encoder(FILES, backend="auto", shadow=NO_SHADOW)
