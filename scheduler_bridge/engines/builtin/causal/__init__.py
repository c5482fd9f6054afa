"""Ordinary causal models: transformers' layers around our paged attention."""

from typing import Any

import numpy as np
import torch

from scheduler_bridge.engines.builtin import memory
from scheduler_bridge.engines.builtin.causal import attention
from scheduler_bridge.engines.builtin.causal.attention import PAGE_TOKENS, LayerCache
from scheduler_bridge.engines.builtin.causal.model import CausalModel
from scheduler_bridge.engines.builtin.checkpoint import unsupported
from scheduler_bridge.engines.builtin.model import Capacity, Chunk
from scheduler_bridge.protocol import ID_DTYPE
from scheduler_bridge.settings import SchedulerSettings

STEP_TOKENS = {"cuda": 2048, "cpu": 512}
# Relative error of the logits that rounding can explain, by the bytes of a weight.
TOLERANCE = {4: 1e-3, 2: 0.15}


def load(settings: SchedulerSettings, network: Any, context_length: int) -> CausalModel:
    device = network.device
    # cuDNN's attention builds a new plan for every context length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        layers = _rehearse(network)
        _check_long_contexts(network.config.get_text_config(), layers, context_length)
    except NotImplementedError as error:
        raise unsupported(settings, str(error)) from error

    step_tokens = settings.chunked_prefill_size or STEP_TOKENS[device.type]
    wanted = memory.wanted_capacity(context_length, PAGE_TOKENS, settings.max_running_requests, step_tokens)
    page_bytes = sum(t[:, :PAGE_TOKENS].nbytes for layer in layers for t in (layer.keys, layer.values))
    free, share = memory.free_bytes(device), memory.CACHE_SHARE[device.type]
    capacity = memory.plan_capacity(settings, wanted, page_bytes, free, share)
    return CausalModel(network, capacity, [layer.resized(capacity.pages) for layer in layers])


def _rehearse(network: Any) -> list[LayerCache]:
    """Switch to paged attention and return each layer's shape, if packed chunks give transformers' logits.

    This finds whatever else carries state between tokens, such as a convolution or a recurrence.
    """
    config = network.config.get_text_config()
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has layers of the type {min(other)}")
    if not network.is_backend_compatible():
        raise NotImplementedError(f"{type(network).__name__} does not let its attention be replaced")

    ids = np.random.default_rng(0).integers(config.vocab_size, size=(2, 12))
    expected = network(input_ids=torch.from_numpy(ids).to(network.device), use_cache=False).logits.float()
    network.set_attn_implementation(attention.NAME)
    model = CausalModel(network, Capacity(PAGE_TOKENS, PAGE_TOKENS, 2, 2, 2 * PAGE_TOKENS), [])
    errors = []
    for start, end in ((0, 6), (6, 9), (9, 10), (10, 11), (11, 12)):
        chunks = [Chunk(row, start, ids[row, start:end].astype(ID_DTYPE), [row]) for row in range(2)]
        try:
            logits, wanted = model.step(chunks).logits, expected[:, end - 1]
            errors.append((logits - wanted).norm(dim=1) / wanted.norm(dim=1))
        except NotImplementedError:
            raise
        except (RuntimeError, TypeError, ValueError, LookupError) as error:
            raise NotImplementedError(f"it cannot run packed sequences ({type(error).__name__})") from error
    if not model.layers or not torch.cat(errors).median() < TOLERANCE[network.dtype.itemsize]:
        raise NotImplementedError("its logits change when sequences are packed and chunked")
    return model.layers


def _check_long_contexts(config: Any, layers: list[LayerCache], context_length: int) -> None:
    """What a short rehearsal cannot show."""
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and window < context_length and slides and not any(layer.window for layer in layers):
        raise NotImplementedError(
            f"its attention hides its window, unless --context-length is {window} or less"
        )
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and context_length > (
        short := rope["original_max_position_embeddings"]
    ):
        raise NotImplementedError(
            f"its RoPE changes with the batch, unless --context-length is {short} or less"
        )
