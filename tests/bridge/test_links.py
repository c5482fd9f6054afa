import signal

import pytest

from loadtest.servers import free_port
from scheduler_bridge import curve, protocol
from scheduler_bridge.addresses import check_address
from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.errors import StartupError
from tests.bridge.rig import ask, prompt, until


@pytest.mark.parametrize("transport", ["ipc", "tcp"])
async def test_a_scheduler_may_come_late_leave_and_return(rig, caplog, transport):
    address = f"ipc://{rig.folder}/s" if transport == "ipc" else f"tcp://localhost:{free_port()}"
    fleet = await rig.fleet(address, wait=False)
    for farewell in (signal.SIGKILL, signal.SIGTERM):
        with pytest.raises(NotAccepted, match="no scheduler is ready"):
            await ask(fleet, prompt(0))
        running = rig.start(address=address)
        await until(lambda: fleet.ready)
        assert (await ask(fleet, prompt(0))).finish == "length"
        running.process.send_signal(farewell)
        await until(lambda: not fleet.links[0].welcome)
        running.process.wait(20)
    assert "it has shut down" in fleet.why_unready()
    assert "--bridge-keys" not in caplog.text


async def test_only_the_right_keys_on_both_ends_connect(rig):
    right, wrong, mixed = (rig.folder / name for name in ("right", "wrong", "mixed"))
    for folder in (right, wrong, mixed):
        curve.generate(folder)
    # This gateway knows the scheduler's public key, but has a key of its own.
    (mixed / "scheduler.key").write_bytes((right / "scheduler.key").read_bytes())
    plain = rig.start(address=f"tcp://127.0.0.1:{free_port()}")
    locked = rig.start("--bridge-keys", right, address=f"tcp://127.0.0.1:{free_port()}")
    for running, keys in ((locked, wrong), (locked, mixed), (locked, None), (plain, right)):
        fleet = await rig.fleet(running, keys=keys, wait=False)
        await until(lambda fleet=fleet: "--bridge-keys" in fleet.why_unready(), 15)
        assert not fleet.ready
    locked.wait_for_log("refused a gateway whose key", 30)
    assert (await ask(await rig.fleet(locked, keys=right), prompt(0))).finish == "length"


def test_keys_are_private_and_never_overwritten_and_survive_an_editor(tmp_path):
    curve.generate(tmp_path)
    keys, secret = curve.load(tmp_path, "gateway"), tmp_path / "gateway.key_secret"
    assert secret.stat().st_mode & 0o077 == 0
    with pytest.raises(StartupError, match="already holds keys"):
        curve.generate(tmp_path)
    secret.write_bytes(b"\xef\xbb\xbf" + secret.read_bytes().replace(b"\n", b"\r\n"))
    assert curve.load(tmp_path, "gateway") == keys
    for damaged in (b"", secret.read_bytes().replace(keys.secret, b"short"), b'public-key = "\xff\xfe"'):
        secret.write_bytes(damaged)
        with pytest.raises(StartupError, match=r"needs gateway\.key_secret and scheduler\.key"):
            curve.load(tmp_path, "gateway")


async def test_another_vocabulary_or_protocol_version_is_refused_by_name(rig, monkeypatch):
    running = rig.start()
    stranger = await rig.fleet(running, vocabulary="another", wait=False)
    await until(lambda: "different vocabularies; give both the same --model" in stranger.why_unready())
    monkeypatch.setattr(protocol, "VERSIONS", (98, 99))
    future = await rig.fleet(running, wait=False)
    await until(lambda: "version [98, 99] and the scheduler [1]" in future.why_unready())
    monkeypatch.setattr(protocol, "VERSIONS", (1, 99))
    assert (await rig.fleet(running)).links[0].welcome.version == 1
    assert not stranger.ready and not future.ready


async def test_binding_takes_neither_a_live_socket_nor_a_file(rig):
    first, notes = rig.start(), rig.folder / "notes"
    notes.write_text("mine")
    for address, message in ((first.address, "another scheduler"), (f"ipc://{notes}", "not a socket")):
        second = rig.start(address=address, wait=False)
        assert second.process.wait(60) == 1
        assert message in second.log() and "Traceback" not in second.log()
    assert notes.read_text() == "mine"
    assert (await ask(await rig.fleet(first), prompt(0))).finish == "length"


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("tcp://192.0.2.1:5555", "forebay keygen"),
        ("tcp://0.0.0.0:5555", "forebay keygen"),
        ("tcp://[2001:db8::1]:5555", "forebay keygen"),
        ("ipc:///" + "x" * 200, "at most"),
        *(
            (address, "write ipc:///")
            for address in (
                "ipc://",
                "localhost:1",
                "tcp://*:1",
                "tcp://localhost:1/",
                "tcp://localhost:70000",
            )
        ),
    ],
)
def test_a_bad_address_says_what_to_write(address, message):
    with pytest.raises(StartupError, match=message):
        check_address("--bind", address, None)
