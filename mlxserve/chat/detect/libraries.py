"""Tool formats from other people's parsers, for calls that no description reads.

Those parsers read a whole call at once, so it is not streamed. Under a grammar, its tags hold JSON.
"""

import importlib
import logging
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

from transformers.utils.chat_parsing import parse_response

from mlxserve.chat.formats import FORMATS, TAG, Format, json_between

log = logging.getLogger(__name__)

_PACKAGES = ("mlx_lm.tool_parsers", "mlx_vlm.tools.parsers")


def library_formats(response_template: dict[str, Any] | None) -> Iterator[Format]:
    """The checkpoint's own description of its replies, then mlx-lm's parsers, then mlx-vlm's.

    A library is imported only when its turn comes.
    """
    if response_template:
        described = _checkpoint_format(response_template)
        if described:
            yield described
    for package in _PACKAGES:
        for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
            parser = importlib.import_module(f"{package}.{found.name}")
            opener, closer = parser.tool_call_start, parser.tool_call_end
            if closer and not any(ours.opener.startswith(opener) for ours in FORMATS.values()):
                yield json_between(opener, closer, ".*?", parser.parse_tool_call)


def _checkpoint_format(template: dict[str, Any]) -> Format | None:
    """A format from the `response_template` in a checkpoint's tokenizer_config.json."""
    try:
        field = template["fields"]["tool_calls"]
        opener, closer = _delimiters(field, "open")[0], _delimiters(field, "close")[-1]
    except (LookupError, TypeError, AttributeError):
        log.debug("the checkpoint's response_template has no tags around its tool calls")
        return None

    def parse(body: str, tools: Any) -> list[Any]:
        typed = [{"type": "function"} | tool for tool in tools]
        message = parse_response(opener + body + closer, template, prefix="", tools=typed)
        return [call.get("function", call) for call in message["tool_calls"]]

    return json_between(opener, closer, ".*?", parse)


def _delimiters(field: dict[str, Any], side: str) -> list[str]:
    """A field's literal delimiter on one side, or the tags in its pattern."""
    literal = field.get(side)
    if literal:
        return [literal if isinstance(literal, str) else literal[0]]
    pattern = re.sub(r"\(\?P<\w+>", "(", field[f"{side}_pattern"])
    return TAG.findall(re.sub(r"\\(\W)", r"\1", pattern))
