"""Time to first token through the gateway, for prompts that share a long prefix."""

import json
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np

from loadtest.servers import serve

PREFIX_TOKENS = 61_440
NEW_TOKENS = (4096, 512)
WARM_UPS, REPEATS = 2, 15  # the first warm-up computes the prefix, the second marks where prompts part
FLAGS = {"eager": ("--cuda-graph-max-bs-prefill", 0), "graph": ()}


def first_token_ms(folder: Path, vocab_size: int) -> dict[int, dict[str, float]]:
    """Medians by new tokens and mode. Two servers run side by side and get the same prompts in turns."""
    generator = np.random.default_rng(0)
    prefix = generator.integers(vocab_size, size=PREFIX_TOKENS).tolist()
    medians = {}
    with ExitStack() as stack:
        client = stack.enter_context(httpx.Client(timeout=600))
        common = ("--model", folder, "--cache-tokens", 2**20)
        servers = {mode: stack.enter_context(serve(*common, *flags)) for mode, flags in FLAGS.items()}
        for new in NEW_TOKENS:
            times: dict[str, list[float]] = {mode: [] for mode in servers}
            for turn in range(WARM_UPS + REPEATS):
                ids = prefix + generator.integers(vocab_size, size=new).tolist()
                for mode, server in servers.items():
                    elapsed_ms, cached_tokens = _ask(client, server.url, ids)
                    if turn >= WARM_UPS:
                        assert cached_tokens == PREFIX_TOKENS, f"{mode} reused {cached_tokens} tokens"
                        times[mode].append(elapsed_ms)
            medians[new] = {mode: statistics.median(each) for mode, each in times.items()}
        for mode, server in servers.items():
            counted = {each for each in FLAGS if server.metric("forebay_prefill_steps_total", mode=each)}
            assert counted == {mode}, f"the {mode} server ran {counted} steps"
    return medians


def _ask(client: httpx.Client, url: str, ids: list[int]) -> tuple[float, int]:
    sampling = {"max_new_tokens": 1, "temperature": 0}
    body = json.dumps({"input_ids": ids, "sampling_params": sampling, "stream": True}).encode()
    began = time.perf_counter()
    with client.stream(
        "POST", f"{url}/generate", content=body, headers={"content-type": "application/json"}
    ) as response:
        events = [(time.perf_counter(), line) for line in response.raise_for_status().iter_lines() if line]
    arrived, first = events[0]
    return (arrived - began) * 1e3, json.loads(first.removeprefix("data:"))["meta_info"]["cached_tokens"]
