"""A gateway and two schedulers on three network stacks, which nothing joins to this machine's own."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from loadtest.servers import serve, wait_until
from scheduler_bridge import curve
from tests.bridge.rig import smol

# It runs beside the gateway, and prints each line of a response as it comes.
CLIENT = """
import sys, urllib.request as http
body = sys.argv[2].encode() or None
request = http.Request(sys.argv[1], body, {"content-type": "application/json"})
for line in http.build_opener(http.ProxyHandler({})).open(request, timeout=60):
    print(line.decode().strip(), flush=True)
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


def test_a_cut_link_moves_its_streams_and_is_used_again_once_restored(rig):
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    home, *hosts = (f"forebay-{os.getpid()}-{name}" for name in ("gateway", "0", "1"))
    try:
        for name in (home, *hosts):
            ip(f"netns add {name}")
            rig.callback(ip, f"netns delete {name}")
        for index, host in enumerate(hosts):
            ip(f"-n {home} link add wire{index} type veth peer name wire netns {host}")
    except subprocess.CalledProcessError as error:
        pytest.skip(f"network namespaces are not permitted here: {error.stderr.decode().strip()}")
    ip(f"-n {home} link set lo up")
    curve.generate(keys := rig.folder / "keys")
    addresses = [f"tcp://10.0.{index}.2:5555" for index in range(2)]
    for index, host in enumerate(hosts):
        for name, wire, last in ((home, f"wire{index}", 1), (host, "wire", 2)):
            ip(f"-n {name} address add 10.0.{index}.{last}/24 dev {wire}")
            ip(f"-n {name} link set {wire} up")
        python = rig.python("ip", "netns", "exec", host, sys.executable)
        rig.start("--bridge-keys", keys, "--sim-token-ms", 10, address=addresses[index], python=python)
    python = rig.python("ip", "netns", "exec", home, sys.executable)
    flags = ["--bridge-keys", keys, "--scheduler", addresses[0], "--scheduler", addresses[1]]
    server = rig.enter_context(serve("--model", smol().folder, *flags, python=python))

    def lines(path, body=""):
        command = [python, "-c", CLIENT, server.url + path, body]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
            yield from (line.removeprefix("data: ") for line in client.stdout if "{" in line)

    def states():
        return [
            (each["state"], each.get("running_requests"))
            for each in json.loads(*lines("/server_info"))["schedulers"]
        ]

    def generate(on_first_event=lambda: None):
        body = {"text": "Hello", "stream": True, "sampling_params": {"max_new_tokens": 120}}
        events = lines("/generate", json.dumps(body))
        first = next(events)
        on_first_event()
        events = [json.loads(line) for line in (first, *events)]
        assert events[-1]["meta_info"]["completion_tokens"] == 120
        return events[-1]["text"]

    def records(count):
        def found():
            logged = [json.loads(line) for line in server.log().splitlines() if '"route":"/generate"' in line]
            return logged if len(logged) == count else None

        return wait_until(found)

    wait_until(lambda: states() == [("ready", 0)] * 2)
    undisturbed = generate()
    cut = addresses.index(records(1)[0]["scheduler"])
    disturbed = generate(lambda: ip(f"-n {hosts[cut]} link set wire down"))
    assert disturbed == undisturbed
    assert (records(2)[1]["scheduler"], records(2)[1]["moves"]) == (addresses[1 - cut], 1)
    assert states()[cut] == ("down", None)

    ip(f"-n {hosts[cut]} link set wire up")
    wait_until(lambda: states() == [("ready", 0)] * 2)
    rig.by_address[addresses[1 - cut]].process.kill()
    assert generate() == undisturbed
    assert records(3)[2]["scheduler"] == addresses[cut]
