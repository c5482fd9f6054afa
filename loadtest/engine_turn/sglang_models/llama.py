"""A Llama whose tokens see only themselves.

SGLang's CPU attention recomputes a cached prefix, which takes many seconds at 100,000 tokens. The polling
in that time would cost more than all that the benchmark is to measure.
"""

from typing import Any

from sglang.srt.models import llama


class LlamaForCausalLM(llama.LlamaForCausalLM):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for layer in self.model.layers:
            layer.self_attn.attn.forward = lambda _query, _key, value, *_, **__: value


EntryClass = LlamaForCausalLM
