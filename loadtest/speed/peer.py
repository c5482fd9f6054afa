"""vLLM's Rust front end, the fastest peer, in front of an engine that costs nothing.

Each request gets a fixed number of tokens, one a step. The engine's link is private to vLLM and changes
between releases, hence the exact pin.
"""

import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int64
from dataclasses import dataclass

import msgpack
import zmq

from loadtest.servers import Running, answers, free_port, wait_until
from loadtest.v4_folder import CACHE, extract, v4_folder
from loadtest.workload import MODEL

VERSION = "0.35.0"
ADD_REQUEST, ABORT, UTILITY_CALL = b"\0", b"\1", b"\3"
HELLO_TOKEN, FINISHED_BY_LENGTH = 19923, 1
ENGINE_INFO = {
    "max_model_len": 2_000_000, "num_gpu_blocks": 100_000, "block_size": 256,
    "dp_stats_address": None, "dtype": "bfloat16", "vllm_version": VERSION, "world_size": 1,
    "data_parallel_size": 1, "tensor_parallel_size": 1, "pipeline_parallel_size": 1,
    "decode_context_parallel_size": 1, "data_parallel_rank": 0, "max_num_seqs": 256,
    "max_num_batched_tokens": 8192, "instance_id": "peer", "supports_lora": False, "max_loras": 0,
}  # fmt: skip
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


@dataclass
class Peer(Running):
    prompt_tokens: Callable[[], int]  # that its engine has been sent so far


@contextmanager
def vllm_rs(tokens: int = 1, step_ms: float = 0, cache_mib: int = 0) -> Iterator[Peer]:
    """`cache_mib` turns on the peer's prompt cache, which is off by default."""
    binary = CACHE / f"vllm-{VERSION}" / "vllm-rs"
    if not binary.exists():
        extract(f"vllm=={VERSION}", ["vllm/vllm-rs"], binary.parent)
        binary.chmod(0o755)
    port, handshake_port = free_port(), free_port()
    command = [
        binary, "serve", v4_folder(), "--served-model-name", MODEL, "--host", "127.0.0.1", "--port", port,
        "--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", handshake_port,
        "--data-parallel-size-local", 0, "--tool-call-parser", "deepseek_v4",
        "--reasoning-parser", "deepseek_v4", "--disable-access-log",
    ]  # fmt: skip
    env = {**os.environ, **OFFLINE, **({"FASTOKENS_SEGMENT_CACHE": str(cache_mib)} if cache_mib else {})}
    prompt_tokens = multiprocessing.RawValue(c_int64)
    engine = multiprocessing.get_context("spawn").Process(
        target=_answer, args=(handshake_port, tokens, step_ms / 1000, prompt_tokens), daemon=True
    )
    log_path = binary.with_name("log")
    with (
        log_path.open("ab") as log,
        subprocess.Popen(list(map(str, command)), env=env, stdout=log, stderr=log) as process,
    ):
        engine.start()
        try:
            running = Peer(process, log_path, f"http://127.0.0.1:{port}", lambda: prompt_tokens.value)
            wait_until(lambda: answers(running.url), 120)
            yield running
        finally:
            process.kill()
            engine.kill()


def _id_and_length(body: memoryview) -> tuple[str, int]:
    """Read only the request's start: walking the prompt would be charged to the peer."""
    unpacker = msgpack.Unpacker(read_size=512)
    unpacker.feed(body[:512])
    unpacker.read_array_header()
    request_id = unpacker.unpack()
    unpacker.read_array_header()  # the prompt: its type, its shape, and then its ids
    unpacker.skip()
    (length,) = unpacker.unpack()
    return request_id, length


def _step(remaining: dict[str, int]) -> bytes:
    """Give every running request one token, and drop those that are done."""
    rows, finished = [], []
    for rid, left in remaining.items():
        remaining[rid] = left - 1
        rows.append([rid, [HELLO_TOKEN], None, None, None, FINISHED_BY_LENGTH if left == 1 else None])
        if left == 1:
            finished.append(rid)
    for rid in finished:
        del remaining[rid]
    return bytes(msgpack.packb([0, rows, None, time.monotonic(), None, finished or None]))


def _answer(handshake_port: int, tokens: int, step_s: float, prompt_tokens: c_int64) -> None:
    def dial(kind: int, address: str) -> zmq.Socket[bytes]:
        link: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        if kind == zmq.DEALER:
            link.identity = b"\0\0"  # engine index 0
        link.connect(address)
        return link

    handshake = dial(zmq.DEALER, f"tcp://127.0.0.1:{handshake_port}")
    handshake.send(msgpack.packb({"status": "HELLO", "local": False, "headless": True}))
    addresses = msgpack.unpackb(handshake.recv())["addresses"]
    inputs, outputs = dial(zmq.DEALER, addresses["inputs"][0]), dial(zmq.PUSH, addresses["outputs"][0])
    handshake.send(msgpack.packb({"status": "READY", "local": False, "headless": True}))
    inputs.send(msgpack.packb(ENGINE_INFO))
    remaining: dict[str, int] = {}
    while True:
        while not remaining or inputs.poll(0):
            kind, body, *_ = inputs.recv_multipart(copy=False)
            if kind.bytes == ADD_REQUEST:
                rid, length = _id_and_length(body.buffer)
                remaining[rid] = tokens
                prompt_tokens.value += length
            elif kind.bytes == ABORT:
                for rid in msgpack.unpackb(body.bytes):
                    remaining.pop(rid, None)
            elif kind.bytes == UTILITY_CALL:
                _, call_id, method, *_ = msgpack.unpackb(body.bytes)
                result = ["generate"] if "tasks" in method else None
                outputs.send(msgpack.packb([0, [], None, time.monotonic(), [call_id, None, [None, result]]]))
        if step_s:
            time.sleep(step_s)
        outputs.send(_step(remaining))
