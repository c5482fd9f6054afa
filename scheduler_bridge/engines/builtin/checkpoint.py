"""Loads a checkpoint with transformers, after refusing what cannot work and before any large download."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM

from scheduler_bridge.engines.builtin.memory import GIB, free_bytes
from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles, fetch
from scheduler_bridge.settings import SchedulerSettings


def unsupported(settings: SchedulerSettings, reason: str) -> StartupError:
    return StartupError(f"--engine builtin cannot serve {settings.model}: {reason}; use --engine sglang")


def choose_dtype(settings: SchedulerSettings, device: torch.device) -> torch.dtype:
    automatic = "bfloat16" if device.type == "cuda" else "float32"
    dtype: torch.dtype = getattr(torch, automatic if settings.dtype == "auto" else settings.dtype)
    return dtype


def load_checkpoint(
    settings: SchedulerSettings, files: ModelFiles, device: torch.device, dtype: torch.dtype
) -> Any:
    """A transformers causal model on `device`. Code in the model's folder is never run."""
    if quantization := files.config.get("quantization_config"):
        raise unsupported(settings, f"its weights are quantized ({quantization.get('quant_method')})")
    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # each architecture checks its configuration in its own way
        kind = files.config.get("model_type")
        raise unsupported(
            settings, f"transformers builds no causal model of type {kind!r} from it ({_brief(error)})"
        ) from error
    needed, free = outline.num_parameters() * dtype.itemsize, free_bytes(device)
    if needed > free:
        reason = (
            f"its weights need {needed / GIB:.1f} GiB, and {free / GIB:.1f} GiB are free on {device.type}"
        )
        raise unsupported(settings, reason)

    folder = fetch(settings.model, settings.revision, weights=True).folder
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            use_kernels=False,  # or it may fetch code from the hub on a GPU
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise StartupError(
            f"cannot load the weights of {settings.model} ({_brief(error)}); "
            "name a model with complete safetensors files"
        ) from error
    model, report = loaded
    if missing := report["missing_keys"]:  # transformers fills them with random numbers
        raise StartupError(f"{settings.model} lacks the weight {min(missing)}; name a complete checkpoint")
    return model.to(device).eval().requires_grad_(False)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0][:160]
