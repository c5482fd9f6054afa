import os
import sys
import threading
import time

import pytest

from gateway.tokens import shadow as shadow_module
from gateway.tokens.shadow import Shadow


def settle():
    for thread in threading.enumerate():
        if thread.name == "shadow":
            thread.join(30)


@pytest.fixture
def unlimited(monkeypatch):
    monkeypatch.setattr(shadow_module, "CPU_SHARE", 1e9)


def recording(rate):
    results = []
    return Shadow(rate, lambda *result: results.append(result)), results


@pytest.mark.parametrize(("rate", "fewest", "most"), [(0, 0, 0), (0.25, 40, 160), (1, 400, 400)])
def test_checks_are_sampled_at_the_rate(unlimited, rate, fewest, most):
    shadow, results = recording(rate)
    for _ in range(400):
        shadow.offer("tokens", lambda: True, pytest.fail)
        settle()
    assert fewest <= results.count(("tokens", True)) <= most


def test_offers_are_dropped_while_a_check_runs(unlimited):
    shadow, results = recording(1)
    release = threading.Event()
    shadow.offer("tokens", lambda: release.wait(30), pytest.fail)
    shadow.offer("history", lambda: True, pytest.fail)
    release.set()
    settle()
    assert results == [("tokens", True)]


def test_costly_check_pauses_checking(monkeypatch):
    def burn():
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass
        return True

    monkeypatch.setattr(shadow_module, "CPU_SHARE", 1e-5)
    shadow, results = recording(1)
    for kind in ("tokens", "history"):
        shadow.offer(kind, burn, pytest.fail)
        settle()
    assert results == [("tokens", True)]


def test_a_check_rests_between_its_steps_for_what_they_cost(monkeypatch):
    rests = []

    def check():
        while time.thread_time() < 0.1:
            pass
        shadow.rest()
        return True

    monkeypatch.setattr(shadow_module, "CPU_SHARE", 1e-4)
    monkeypatch.setattr(time, "sleep", rests.append)
    shadow, results = recording(1)
    shadow.rest()  # not on a check's thread
    shadow.offer("tokens", check, pytest.fail)
    settle()
    assert results == [("tokens", True)]
    assert len(rests) == 1 and rests[0] > 900


def test_check_that_raises_is_logged_without_its_text_and_checking_goes_on(unlimited, caplog):
    shadow, results = recording(1)
    turned_off = []
    shadow.offer("history", lambda: bool(int("secret")), lambda: turned_off.append("history"))
    settle()
    shadow.offer("tokens", lambda: False, lambda: turned_off.append("tokens"))
    settle()
    assert (results, turned_off) == ([("tokens", False)], ["tokens"])
    assert "ValueError" in caplog.text and "secret" not in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority for each thread")
def test_only_the_checking_thread_has_a_low_priority():
    shadow, results = recording(1)
    before = os.nice(0)
    shadow.offer("tokens", lambda: os.nice(0) == min(19, before + shadow_module.NICENESS), print)
    settle()
    assert (results, os.nice(0)) == ([("tokens", True)], before)
