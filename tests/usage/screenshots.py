"""Pictures of the status page, to look at after a change: `python -m tests.usage.screenshots FOLDER`.

The gateway and its live requests are real, on `sim`. The past hour and month are made up.
"""

import asyncio
import base64
import math
import random
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path

from gateway.observe.record import Divergence, Record
from gateway.state.folder import StateFolder
from gateway.usage.ledger import Ledger, Meter
from loadtest import servers
from loadtest.v4_folder import v4_folder
from tests.operations.support import CHAT, bearer, chat, http
from tests.usage.browser import LAPTOP, PHONE, chromium
from tests.usage.team import write_keys

MODEL = "deepseek-v4-flash"
KEYS = {
    "operator": {"admin": True},
    "backend": {"tokens_per_day": "20M"},
    "frontend": {"tokens_per_day": "20M"},
    "nightly-jobs": {"tokens_per_day": "8M"},
    "research": {},
}
ENGINE = ["--engine", "sim", "--sim-token-ms", 25, "--max-running-requests", 2, "--max-queued-requests", 16]


async def make_up_the_past(folder):
    chance, now = random.Random(3), time.time()
    at, names = now, list(KEYS)[1:]
    with closing(StateFolder(folder)) as state:
        ledger = Ledger(state, lambda: at)

        def count(key, prompt, cached, reply, **fields):
            record = Record("", prompt_tokens=prompt, cached_tokens=cached, completion_tokens=reply, **fields)
            ledger.count_ended(Meter(key, MODEL, record))

        for day in range(29, 0, -1):
            at = now - day * 86400
            for key in names:
                count(key, int(chance.uniform(3e6, 8e6) * (0.15 if day % 7 in (3, 4) else 1)), 0, 0)
            await ledger.sync()
        for minute in range(59, -2, -1):  # into the next minute, which may begin before the pictures
            at, rush = now - minute * 60, math.exp(-(((minute - 22) / 4) ** 2))
            for key in chance.choices(names, (4, 2, 5, 1), k=60):
                prompt, lost = chance.randrange(20_000, 90_000), None
                cached = prompt - chance.randrange(500, 3000)
                if chance.random() < 0.02 + 0.2 * rush:
                    cause = chance.choices(("system", "tools", "message", "settings"), (2, 6, 3, 1))[0]
                    lost, cached = Divergence(cause, None, cached // 2), cached // 2
                first_token_ms = chance.lognormvariate(6, 0.35) * (1 + 1.8 * rush)
                count(key, prompt, cached, 400, first_token_ms=first_token_ms, divergence=lost)
            await ledger.sync()


def main(out):
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder, model = Path(stack.enter_context(tempfile.TemporaryDirectory())), ["--model", v4_folder()]
        write_keys(folder / "keys.toml", KEYS)
        asyncio.run(make_up_the_past(folder))
        flags = ["--api-keys-file", folder / "keys.toml", "--state-dir", folder, "--drain-timeout-s", 0]
        schedulers = []
        for _ in range(2):
            address = f"tcp://127.0.0.1:{servers.free_port()}"
            engine = servers.scheduler(*model, *ENGINE, "--cache-tokens", "256k", address=address)
            schedulers.append(stack.enter_context(engine))
            flags += ["--scheduler", address]
        server = stack.enter_context(servers.serve(*model, *flags, "--served-model-name", MODEL))
        browser = stack.enter_context(chromium())

        def shoot(name, whole=True):
            for (screen, size), scheme in product((("laptop", LAPTOP), ("phone", PHONE)), ("light", "dark")):
                browser.look_as(size, scheme, scale=1.5)
                height = browser.execute_script("return document.documentElement.scrollHeight")
                clip = {"x": 0, "y": 0, "width": size[0], "height": height, "scale": 1}
                area = {"clip": clip, "captureBeyondViewport": True} if whole else {}
                data = browser.execute_cdp_cmd("Page.captureScreenshot", area)["data"]
                (out / f"{name}-{screen}-{scheme}.png").write_bytes(base64.b64decode(data))

        browser.open(server.url)
        browser.sign_in("wrong")
        browser.wait_for("does not accept")
        shoot("sign-in")
        for turn, key in enumerate(("nightly-jobs", "backend", "nightly-jobs", "frontend", "research")):
            text = f"{turn} " + "Some code to read. " * (4000 + turn * 7919 % 9000)
            for more, max_tokens in (("", 1), ("More. " * 700, 90_000))[turn == 4 :]:
                body = chat(text + more, max_tokens, stream=max_tokens > 1)
                stack.enter_context(http.stream("POST", server.url + CHAT, json=body, headers=bearer(key)))
            time.sleep(1.5)
        browser.sign_in("operator")
        browser.wait_for("ANTHROPIC_BASE_URL")
        shoot("admin")
        browser.look_as(LAPTOP)
        browser.execute_script("document.documentElement.style.scrollbarWidth = 'none'")
        browser.look_as((LAPTOP[0], round(browser.one("#keys-title").rect["y"]) - 20), scale=1.5)
        browser.save_screenshot(out / "status.png")  # the one in docs/
        browser.one("[data-stop-key]").click()
        shoot("stop", whole=False)
        browser.one("dialog button").click()
        browser.execute_script("scrollTo(0, 0)")
        schedulers[1].process.kill()
        browser.wait_for("Degraded")
        shoot("degraded")
        browser.one("[data-sign-out]").click()
        browser.sign_in("research")
        browser.wait_for("your key’s alone")
        shoot("own")
        server.process.kill()
        browser.wait_for("is down")
        shoot("down", whole=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
