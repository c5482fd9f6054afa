"""What the adapters make of a prompt with images, against each real engine's own code."""

import subprocess

import pytest

from loadtest import real_engines
from loadtest.servers import ROOT
from tests.conformance.deployment import EMBEDDED


@pytest.mark.parametrize("engine", EMBEDDED)
def test_an_engine_takes_our_pictures_and_expands_them_to_our_length(engine):
    command = [real_engines.python(engine), "-m", "tests.conformance.engine_images", engine]
    result = subprocess.run(
        command, cwd=ROOT, env=real_engines.environment(engine), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
