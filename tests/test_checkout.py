"""A checkout runs without being installed, as on a GPU host that has no network."""

import subprocess
import sys

from gateway.version import VERSION
from loadtest.servers import ROOT

WITHOUT_AN_INSTALL = """
from importlib.metadata import Distribution
find = Distribution.from_name
Distribution.from_name = lambda name: find("not-installed" if name == "forebay" else name)

import gateway.launch.serve
from gateway.cli import main
main(["--version"])
"""


def test_the_gateway_loads_and_knows_its_version():
    assert VERSION in subprocess.check_output([sys.executable, "-c", WITHOUT_AN_INSTALL], cwd=ROOT, text=True)
