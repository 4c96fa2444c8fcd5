"""Markdown as a tree. A node is a string, which is always text, or `[tag, attributes, *nodes]`.

Tags and the names of attributes come from the parser or from here, and never from the text.
"""

from typing import Any

import msgspec
from markdown_it.tree import SyntaxTreeNode

from mlxserve.api.markdown.formula import formula
from mlxserve.api.markdown.highlight import highlight
from mlxserve.api.markdown.syntax import create_parser

_PARSER = create_parser()
# Each of these runs right to left if its own text does.
_DIRECTED = {"p", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "ul", "ol"}


class Block(msgspec.Struct):
    """A top-level element, and the line of the text on which it starts, from 0."""

    line: int
    node: Any


def blocks(text: str) -> list[Block]:
    root = SyntaxTreeNode(_PARSER.parse(text))
    return [Block(block.map[0], _node(block)) for block in root.children if block.map]


def _children(parent: SyntaxTreeNode) -> list[Any]:
    nodes = []
    for child in parent.children:
        nodes += _children(child) if child.type == "inline" else [_node(child)]
    return [node for node in nodes if node]


def _node(node: SyntaxTreeNode) -> Any:
    match node.type:
        case "text" | "text_special":
            return node.content
        case "softbreak":
            return ["br", {}]
        case "code_inline":
            return ["code", {}, node.content]
        case "fence" | "code_block":
            return _code(node.content, (node.info.split() or [""])[0])
        case "math":
            drawn = formula(node.content, node.info) or node.markup
            return ["div", {"class": "wide"}, drawn] if node.block else drawn
        case "link" | "image":
            return _link(node)
        case "table":
            return ["div", {"class": "wide"}, ["table", {}, *_children(node)]]
        case "th" | "td" if "style" in node.attrs:
            # The page's policy allows no inline style.
            side = str(node.attrs["style"]).removeprefix("text-align:")
            return [node.tag, {"class": side}, *_children(node)]
        case "list_item" if "checked" in node.meta:
            box = {"type": "checkbox", "disabled": True, "checked": node.meta["checked"]}
            return ["li", {"class": "task"}, ["input", box], *_children(node)]
    attributes: dict[str, Any] = {"dir": "auto"} if node.tag in _DIRECTED else {}
    if "start" in node.attrs:
        attributes["start"] = node.attrs["start"]
    return [node.tag, attributes, *_children(node)]


def _link(node: SyntaxTreeNode) -> list[Any]:
    """Make a link, also of a picture: loading one would tell its host what is in its address."""
    address = str(node.attrs.get("href") or node.attrs.get("src") or "")
    label = _children(node) or [address]
    if not _PARSER.validateLink(address):
        return ["span", {}, *label]
    attributes = {"href": address, "title": address, "target": "_blank"}
    return ["a", attributes | {"rel": "noopener noreferrer"}, *label]


def _code(text: str, language: str) -> list[Any]:
    if language == "math" and (drawn := formula(text, "block")):
        return ["div", {"class": "wide"}, drawn]
    return ["pre", {"data-language": language}, *highlight(text, language)]
