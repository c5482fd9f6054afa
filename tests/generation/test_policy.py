import pytest

from gateway.generation.policy import read_overrides
from scheduler_bridge.errors import StartupError


@pytest.mark.parametrize(
    "typed",
    [("temperature=1,top_p=0.95",), ("temperature=1.0", "top_p=0.95"), (" Temperature = 1, top-p=0.95, ",)],
)
def test_thinking_sampling_reads_the_same_however_it_is_typed(typed):
    assert read_overrides(typed) == {"temperature": 1, "top_p": 0.95}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("seed=1", "one of temperature"),
        ("temperature", "NAME=VALUE"),
        ("temperature=3", "<= 2"),
        ("temperature=nan", "temperature"),
        ("temperature=null", "temperature"),
        ("top_k=1.5", "top_k"),
    ],
)
def test_bad_thinking_sampling_names_the_cause(typed, message):
    with pytest.raises(StartupError, match=message):
        read_overrides((typed,))
