"""The literals that DeepSeek's models were trained on. The bars are U+FF5C and the low lines U+2581."""

from importlib.resources import files

import msgspec

from gateway.formats.dsml import DsmlFormat
from gateway.reply.marks import DSML as DSML
from gateway.reply.marks import THINK_CLOSE as THINK_CLOSE
from gateway.reply.marks import THINK_OPEN as THINK_OPEN

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
SYSTEM = "<｜System｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
# With these, a V4.1 that reads images names and outlines things in them.
GROUNDING = tuple(f"<｜{end}{name}｜>" for name in ("ref", "box", "point", "polygon") for end in ("", "/"))

GAP = "\n\n"
JSON_SCHEMA_BEFORE = "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"


class Dialect(msgspec.Struct, frozen=True):
    # A tag is "<" or "</", the DSML token, and one of these three names.
    block: str
    invoke: str
    parameter: str
    namespace_separator: str
    empty_arguments: str  # what a call without arguments has in their place
    xgrammar_style: str  # xgrammar's name for this spelling of arguments
    tools_before: str
    tools_after: str
    json_object: str
    effort: dict[str, str] = {}

    @property
    def calls(self) -> DsmlFormat:
        return DsmlFormat(self.block, self.invoke, self.xgrammar_style)

    def qualify(self, name: str, namespace: str | None) -> str:
        if not namespace:
            return name
        # Some versions of Codex name a namespace `mcp__server__`.
        if self.namespace_separator == "__" and (namespace.endswith("_") or name.startswith("_")):
            return namespace + name
        return f"{namespace}{self.namespace_separator}{name}"


DIALECTS = msgspec.json.decode(
    files("gateway.prompt").joinpath("dialects.json").read_bytes(), type=dict[str, Dialect]
)
