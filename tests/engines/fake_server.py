"""A stand-in for the HTTP servers of SGLang and vLLM. It has no model, and counts upwards in ids."""

import asyncio
import json
import threading
from contextlib import suppress

from aiohttp import web
from tokenizers import Tokenizer

from loadtest.servers import free_port

KEY = "the-servers-key"
FIRST_ID = 1000
CONTEXT_LENGTH = 4096
REFUSED_TOP_K = 13
END_THINK = "</think>"
SGLANG_ARGUMENTS = {
    "disaggregation_mode": "null",
    "effective_max_running_requests_per_dp": 8,
    "speculative_algorithm": None,
    "grammar_backend": "xgrammar",
    "skip_tokenizer_init": False,
    "reasoning_parser": None,
    "enable_strict_thinking": False,
    "enable_priority_scheduling": False,
    "incremental_streaming_output": False,
    "enable_metrics": False,
    "watchdog_timeout": 300,
    "cuda_graph_config": {"prefill": {"backend": "disabled"}},
    "memory_usage": {"graph": {"prefill": 0}},
    "device": "cpu",
    "dtype": "float32",
    "tp_size": 1,
    "chunked_prefill_size": 256,
}
VLLM_METRICS = """
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:cache_config_info{engine="0",kv_cache_size_tokens="8192"} 1.0
vllm:num_preemptions_total{engine="0"} 0.0
vllm:iteration_tokens_total_count{engine="0"} 5.0
"""


class FakeServer:
    """It keeps its port through `stop` and `start`. Without `reasons` it is launched with default flags."""

    def __init__(self, engine, model):
        self.engine, self.reasons = engine, False
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.bodies, self.aborted, self.running = [], [], 0
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self._loop = asyncio.new_event_loop()
        self._runner = None
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def start(self):
        async def start():
            app = web.Application()
            app.router.add_route("*", "/{path:.*}", self._answer)
            self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _answer(self, request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        body = await request.json() if request.can_read_body else {}
        match self.engine, request.path:
            case ("sglang", "/ready") | ("vllm", "/health"):
                return web.Response()
            case _, "/tokenize":
                return web.json_response({"tokens": self._tokenizer.encode(body["prompt"]).ids})
            case "sglang", "/server_info":
                arguments = SGLANG_ARGUMENTS | (
                    {"reasoning_parser": "deepseek-v4", "enable_strict_thinking": True}
                    if self.reasons
                    else {}
                )
                limits = {"max_req_len": CONTEXT_LENGTH, "max_req_input_len": CONTEXT_LENGTH - 6}
                return web.json_response({"version": "1.0.1", "internal_states": [arguments], **limits})
            case "sglang", "/v1/loads":
                load = {"dp_rank": 0, "num_used_tokens": 2048, "max_total_num_tokens": 8192}
                load |= {"total_prefill_steps": 0, "decode_moments": None}
                return web.json_response({"process_start_time": 1.0, "loads": [load]})
            case "sglang", "/abort_request":
                self.aborted.append(body["rid"])
                return web.Response()
            case "sglang", "/generate":
                return await self._stream(request, body, self._sglang_events(body))
            case "vllm", "/version":
                return web.json_response({"version": "0.99.0"})
            case "vllm", "/v1/models":
                return web.json_response({"data": [{"max_model_len": CONTEXT_LENGTH}]})
            case "vllm", "/metrics":
                return web.Response(text=VLLM_METRICS)
            case "vllm", "/v1/completions":
                if "thinking_token_budget" in body and not self.reasons:
                    return web.json_response({"error": {"message": "no reasoning parser"}}, status=400)
                return await self._stream(request, body, self._vllm_events(body))
        return web.json_response({"detail": "Not Found"}, status=404)

    async def _stream(self, request, body, events):
        self.bodies.append(body)
        if body.get("sampling_params", body).get("top_k") == REFUSED_TOP_K:
            events = [{"error": {"message": "top_k: not that one", "code": 400}}]
        elif "colour" in json.dumps(body) and self.engine == "sglang":
            abort = {"type": "abort", "status_code": 400, "message": "no such type: colour"}
            events = [{"output_ids": [0], "meta_info": {"finish_reason": abort}}]
        elif "colour" in json.dumps(body):
            events = [{"error": {"message": "no such type: colour", "code": 400}}]
        response = web.StreamResponse()
        await response.prepare(request)
        self.running += 1
        try:
            with suppress(ConnectionError):
                for event in events:
                    text = f"data: {json.dumps(event)}\n\n".encode()
                    await response.write(text[:9])  # events reach a client in pieces
                    await asyncio.sleep(0.02)
                    await response.write(text[9:])
                await response.write(b"data: [DONE]\n\n")
        finally:
            self.running -= 1
        return response

    def _ids(self, count, budget):
        first = self._tokenizer.token_to_id(END_THINK) if budget == 0 else FIRST_ID
        return [first, *range(FIRST_ID + 1, FIRST_ID + count)]

    def _sglang_events(self, body):
        sampling = body["sampling_params"]
        ids = self._ids(sampling["max_new_tokens"], sampling.get("custom_params", {}).get("thinking_budget"))
        for end in range(1, len(ids) + 1):
            finish = {"type": "length"} if end == len(ids) else None
            meta = {"finish_reason": finish, "cached_tokens": 2}
            if body["return_logprob"]:  # after the temperature, as under SGLang's default launch
                row = [-1 / (sampling["temperature"] or 1), 0, None]
                meta |= {"output_token_logprobs": [row] * end, "output_top_logprobs": [[row]] * end}
            yield {"output_ids": ids[:end], "meta_info": meta}

    def _vllm_events(self, body):
        ids = self._ids(body["max_tokens"], body.get("thinking_token_budget"))
        for end, token in enumerate(ids, 1):
            yield {
                "choices": [{"token_ids": [token], "finish_reason": "length" if end == len(ids) else None}]
            }
        yield {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 2}}}
