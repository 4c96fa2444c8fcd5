"""Markdown as a tree. A node is a string, which is always text, or `[tag, attributes, *nodes]`.

Tags and the names of attributes come from the parser or from here, and never from the text.
"""

import re
from typing import Any

import msgspec
from markdown_it.tree import SyntaxTreeNode

from mlxserve.api.markdown.formula import formula
from mlxserve.api.markdown.highlight import highlight
from mlxserve.api.markdown.syntax import create_parser
from mlxserve.api.markdown.tables import unmasked

_PARSER = create_parser()
# Each of these runs right to left if its own text does.
_DIRECTED = {"p", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "ul", "ol"}
_CONTAINERS = {"ordered_list", "bullet_list", "list_item", "heading", "blockquote"}
_LINE_END = re.compile(r"\r\n?|\n")


class Block(msgspec.Struct):
    """A top-level element, and the line of the text on which it starts, from 0."""

    line: int
    node: Any


def blocks(text: str) -> list[Block]:
    lines, found = _LINE_END.split(text), []
    for block in SyntaxTreeNode(_PARSER.parse(text)).children:
        if not block.map:
            continue
        first, end = block.map
        if _is_only_markers(block):
            # An answer such as `42.` or `+` is no empty list.
            found.append(
                Block(first, ["p", {"class": "plain"}, "\n".join(lines[first:end]).strip()])
            )
        else:
            found.append(Block(first, _node(block)))
    return found


def _is_only_markers(block: SyntaxTreeNode) -> bool:
    """Whether a block is a list, a heading or a quotation with nothing in it."""
    if block.type == "inline":
        return not block.content
    return block.type in _CONTAINERS and all(map(_is_only_markers, block.children))


def _children(parent: SyntaxTreeNode) -> list[Any]:
    nodes = []
    for child in parent.children:
        if child.type == "inline":
            nodes += _children(child)
        else:
            nodes.append(_node(child))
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
            return _link(
                str(node.attrs.get("href") or node.attrs.get("src") or ""), _children(node)
            )
        case "definition":
            return _definition(node.meta)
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
    if node.type == "ordered_list" and int(attributes.get("start", 1)) + len(node.children) > 100:
        attributes["class"] = "long-numbers"
    return [node.tag, attributes, *_children(node)]


def _definition(meta: dict[str, str]) -> list[Any]:
    """Show a line such as `[1]: https://example.com`, which is how models list their sources."""
    label, address, title = (unmasked(meta[name]) for name in ("label", "url", "title"))
    nodes = [f"[{label}]: ", _link(address, [_PARSER.normalizeLinkText(address)])]
    if title:
        nodes.append(f" {title}")
    return ["p", {"dir": "auto"}, *nodes]


def _link(address: str, label: list[Any]) -> list[Any]:
    """Make a link, also of a picture: loading one would tell its host what is in its address."""
    label = label or [address]
    if not _PARSER.validateLink(address):
        return ["span", {}, *label]
    attributes = {"href": address, "title": address, "target": "_blank"}
    return ["a", attributes | {"rel": "noopener noreferrer"}, *label]


def _code(text: str, language: str) -> list[Any]:
    if language == "math" and (drawn := formula(text, "block")):
        return ["div", {"class": "wide"}, drawn]
    return ["pre", {"data-language": language}, *highlight(text, language)]
