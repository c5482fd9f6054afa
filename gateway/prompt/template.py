"""Choosing a model's template, from its files and never from its name."""

import logging
from pathlib import Path
from typing import Literal, TypeAlias

from gateway.formats.choosing import FORMATS
from gateway.formats.interface import CallFormat
from gateway.prompt.dialects import DIALECTS, DSML
from gateway.prompt.interface import Checkpoint, Prompt, Template
from gateway.prompt.jinja import JinjaTemplate, read_sources
from gateway.prompt.v4 import V4Template, V41Template, V41VisionTemplate
from gateway.prompt.v32 import V32Template
from scheduler_bridge.errors import StartupError
from scheduler_bridge.images.vision import read_vision
from scheduler_bridge.model_files import ModelFiles

__all__ = ["Checkpoint", "DialectName", "Prompt", "Template", "load_template"]

logger = logging.getLogger(__name__)

DialectName: TypeAlias = Literal["auto", "v32", "v4", "v41", "jinja"]


def load_template(
    files: ModelFiles,
    dialect: DialectName = "auto",
    chat_template: Path | None = None,
    tool_call_parser: str = "auto",
) -> Template:
    if chat_template and dialect not in ("auto", "jinja"):
        raise StartupError(f"--dialect {dialect} uses no Jinja template; leave it or --chat-template out")
    sources = {"default": _read(chat_template)} if chat_template else read_sources(files)
    if dialect == "auto":
        dialect = "jinja" if chat_template else _detect(files, has_jinja=bool(sources))
    if dialect == "jinja":
        if "default" not in sources:
            raise StartupError(
                f"{files.folder} has no chat template; name a chat model, give one with --chat-template, "
                "or set --dialect for a DeepSeek model"
            )
        jinja = JinjaTemplate(sources, files.tokenizer_config)
        jinja.calls = _choose_calls(jinja, tool_call_parser, files)
        return jinja

    if tool_call_parser not in ("auto", "dsml"):
        raise StartupError(
            f"--tool-call-parser {tool_call_parser} cannot read the dialect {dialect}, whose calls are dsml"
        )
    template: V32Template | V4Template
    if dialect == "v4":
        template = V4Template(preview=_is_preview(files))
    elif dialect == "v41":
        template = V41VisionTemplate() if read_vision(files) else V41Template()
    else:
        template = V32Template()
    for token in template.control_tokens:
        if token not in files.added_tokens:
            raise StartupError(
                f"the dialect {dialect} needs the token {token}, which this tokenizer lacks; check --dialect"
            )
    return template


def _choose_calls(template: JinjaTemplate, parser: str, files: ModelFiles) -> CallFormat:
    written = template.written_calls
    if not template.shows_tools:
        logger.warning(
            "The chat template shows the model no tools, so it calls one only if tool_choice forces it. "
            "Give it another with --chat-template, such as config/hermes.jinja for a ChatML model."
        )
    elif parser == "auto" and not written:
        logger.warning(
            "The chat template writes calls in no known format, so the model's calls may come back as text. "
            "If it uses one of dsml, %s, name that with --tool-call-parser.",
            ", ".join(FORMATS),
        )
    if written and parser in ("auto", written.name):
        return written
    if parser == "dsml" or (parser == "auto" and DSML in files.added_tokens):
        return DIALECTS["v4"].calls
    return FORMATS["hermes" if parser == "auto" else parser]


def _read(chat_template: Path) -> str:
    try:
        source = chat_template.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"cannot read --chat-template {chat_template}: {error}") from error
    if "messages" not in source:
        raise StartupError(
            f"--chat-template {chat_template} is not a chat template: it never reads `messages`"
        )
    return source


def _detect(files: ModelFiles, *, has_jinja: bool) -> DialectName:
    architecture = next(iter(files.config.get("architectures") or ()), "")
    # V4.1 comes first, because it may name V4's architecture.
    if files.config.get("model_type") == "deepseek_v41" or architecture.startswith("DeepseekV41"):
        return "v41"
    if architecture.startswith("DeepseekV4"):
        return "v4"
    # The earlier V3 models ship a Jinja template.
    return "v32" if architecture.startswith("DeepseekV3") and not has_jinja else "jinja"


def _is_preview(files: ModelFiles) -> bool:
    """V4's preview checkpoints differ from the release only in the encoder they ship, which is never run."""
    path = files.folder / "encoding" / "encoding_dsv4.py"
    source = path.read_bytes() if path.is_file() else b""
    return b"REASONING_EFFORT_MAX" in source and b"REASONING_EFFORT_PROMPTS" not in source
