"""What the dialects share in translating a message: roles, files, added tools, unknown content."""

import contextlib
import json
import re
from typing import Any, TypeGuard, get_args

import msgspec
from msgspec import Raw, UnsetType
from msgspec.structs import replace

from mlxserve.media.data_uri import holds_pdf
from mlxserve.protocol.errors import field_error
from mlxserve.protocol.parts import Part, Source
from mlxserve.protocol.request import Role, Tool
from mlxserve.router.tasks.earlier_media import left_out

# An optional field that may hold media. It is left as a view of the body, so that it is not copied.
Undecoded = Raw | UnsetType

# The type that stands in for a block, a part or an item that a dialect does not read.
LEFT_OUT = "left_out"
SUMMARY_HEADING = "The conversation so far was compacted into this summary:"

_ROLES: tuple[Role, ...] = get_args(Role)
# The fields in which blocks nest, and those that say nothing to a model.
_NESTING = ("content", "output", "summary", "tool_changes")
_BOOKKEEPING = frozenset({"type", "id", "call_id", "tool_use_id", "status", "cache_control"})
# The group is half of a surrogate pair. Whole pairs and escaped backslashes match to be skipped.
_SURROGATE = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][\da-fA-F]{2}))"
)


def without_half_pairs(body: bytes | bytearray | memoryview) -> bytes:
    """Write U+FFFD for each half of a surrogate pair in JSON, as a cut inside an emoji leaves."""
    return _SURROGATE.sub(lambda found: rb"\ufffd" if found[1] else found[0], body)


class History(msgspec.Struct, frozen=True):
    """Where a body has its conversation, and the types of block in it that its dialect reads.

    A body's struct takes only those types. If it meets another, `decode` has this replace
    them all, and tries again. So an unknown block's fields may hold anything, and a body without
    one is still read in one pass, without copying its media.
    """

    # The body's lists, each with the types of its items. Messages have no type, and so None.
    lists: dict[str, frozenset[str] | None]
    # The types of the blocks inside those items.
    blocks: frozenset[str]
    # Types whose content is of no use to another model, and so get no note.
    silent: frozenset[str] = frozenset()

    def without_unknown(self, content: memoryview, field: str) -> bytes | None:
        """Return the body with a LEFT_OUT for each unknown block, whose `text` is the note.

        `field` is where decoding failed. Returns None if no such block can be the cause.
        """
        if not field.startswith(tuple(f"{name}[" for name in self.lists)):
            return None
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            body = msgspec.json.decode(without_half_pairs(content))
            counts = [self._replace(body.get(name), known) for name, known in self.lists.items()]
            if any(counts):
                return msgspec.json.encode(body)
        return None

    def _replace(self, blocks: Any, known: frozenset[str] | None) -> int:
        """Replace the unknown blocks of a list, at any depth, and return how many there were."""
        if not isinstance(blocks, list):
            return 0
        count = 0
        for index, block in enumerate(blocks):
            if not isinstance(block, dict):
                continue
            kind = block.get("type")
            if known and isinstance(kind, str) and kind not in known:
                blocks[index] = {"type": LEFT_OUT, "text": self._note(kind, block)}
                count += 1
            else:
                count += sum(self._replace(inner, self.blocks) for inner in _nested(block))
        return count

    def _note(self, kind: str, block: dict[str, Any]) -> str:
        text = left_out(f"content of the type {kind[:60]!r}")
        has_content = any(value for key, value in block.items() if key not in _BOOKKEEPING)
        if not has_content or kind in self.silent:
            return ""
        return text


def _nested(block: Any) -> list[Any]:
    """The values of those fields of a message or a block that may be lists of blocks."""
    if not isinstance(block, dict):
        return []
    return [*map(block.get, _NESTING), *_nested(block.get("source"))]


def role(given: str, where: str, allowed: tuple[Role, ...] = _ROLES) -> Role:
    """Validate a message's role, in any case."""
    for known in allowed:
        if known == given.lower():
            return known
    cause = f"must be one of {', '.join(allowed)}, not {given[:200]!r}"
    raise field_error(f"{where}.role", cause)


def is_string(value: Undecoded) -> TypeGuard[Raw]:
    """Whether a field that was left undecoded is there, and is a string."""
    return isinstance(value, Raw) and bytes(memoryview(value)[:1]) == b'"'


def by_content(source: Source) -> Source:
    """Treat a PDF that was sent as an image as a document. Some clients can send only images."""
    if source.kind == "image" and holds_pdf(source.location):
        return replace(source, kind="document")
    return source


def uploaded_file(name: str | None) -> Part:
    """Return the note for a file that is named by its id in another server's store."""
    return left_out(name[:200] if name else "a file", "it was uploaded to another server")


def with_tools(tools: list[Tool], added: list[Tool]) -> list[Tool]:
    """Add the tools that a message brings. One that the prompt lists already stays as it is."""
    listed = {tool.name for tool in tools if not tool.deferred}
    new = {tool.name: tool for tool in added if tool.name not in listed}
    return [*(tool for tool in tools if tool.name not in new), *new.values()]


def added_tool(tool: Tool) -> str:
    """Describe a tool at the message that adds it, so that the prompt's start stays cached."""
    definition = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return f"You can now call this tool:\n{json.dumps(definition, ensure_ascii=False)}"


def removed_tool(name: str) -> str:
    return f"You can no longer call the tool {name}."
