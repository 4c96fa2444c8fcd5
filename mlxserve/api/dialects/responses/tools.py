"""The Responses API's tools. Models know only functions, so each kind of tool becomes one."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from mlxserve.api.dialects import options
from mlxserve.api.dialects.content import with_tools
from mlxserve.api.dialects.options import Schema
from mlxserve.protocol.notices import notify
from mlxserve.protocol.request import Tool

SEARCH = "tool_search"
# The namespace of the tools that have none.
_DEFAULT_NAMESPACE = "functions"
_SEARCH_PARAMETERS: Schema = {"type": "object", "properties": {"query": {"type": "string"}}}


def function_name(namespace: str | None, name: str | None) -> str:
    """The one name by which a model knows a tool, such as `mcp__notes__look`."""
    if not namespace or not name or namespace == _DEFAULT_NAMESPACE:
        return name or ""
    return f"{namespace.removesuffix('__')}__{name}"


class CustomToolFormat(Struct, omit_defaults=True):
    """The grammar of a custom tool's input."""

    type: str
    syntax: str | None = None
    definition: str | None = None


class ResponseTool(Struct, omit_defaults=True):
    """An item of `tools`, or a reference to one. It has the fields of every type of tool."""

    type: str
    name: str | None = None
    namespace: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: CustomToolFormat | None = None
    defer_loading: bool | None = None
    execution: str | None = None
    server_label: str | None = None
    tools: "list[ResponseTool] | None" = None

    def __post_init__(self) -> None:
        # A response repeats its tools, and clients' types require this there.
        if self.type == "namespace":
            self.description = self.description or ""

    @property
    def is_run_by_client(self) -> bool:
        """Whether the client runs it. Others, such as `web_search`, are OpenAI's."""
        is_search = self.type == SEARCH and self.execution == "client"
        return is_search or self.type in ("function", "custom", "namespace")

    def neutral(self, where: str, namespace: str | None, preface: str, deferred: bool) -> Tool:
        """Translate any of the client's tools but a namespace. `preface` opens its description."""
        name = SEARCH if self.type == SEARCH else function_name(namespace, self.name)
        description = "\n\n".join(filter(None, [preface, self.description]))
        if self.type != "custom":
            schema = self.parameters
            if self.type == SEARCH and not schema:
                schema = _SEARCH_PARAMETERS
            where = f"{where}.parameters"
            return options.tool(where, name, description, schema, self.strict, deferred)
        # A custom tool is a function whose one parameter is its text.
        text: Schema = {"type": "string", "description": "The tool's whole input, as plain text"}
        grammar = self.format.definition if self.format else None
        is_regex = bool(self.format and self.format.syntax == "regex" and grammar)
        if is_regex:
            text["pattern"] = f"^(?:{grammar})$"
        elif grammar:
            text["description"] += f", in this grammar:\n{grammar}"
            notify(f"did not enforce the grammar of {name[:100]!r}: the model only sees it", where)
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return options.tool(f"{where}.format", name, description, schema, is_regex, deferred)


@dataclass
class Toolset:
    """The functions that a model is offered, and how a call of each goes back to the client."""

    offered: list[Tool] = field(default_factory=list)
    # By function name: the `type`, `name` and any `namespace` of the item for a call.
    calls: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The notes for the model on OpenAI's own tools.
    missing: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, tools: list[ResponseTool]) -> "Toolset":
        """Translate a request's `tools`. A tool stays deferred only if a search can find it."""
        can_search = any(tool.type == SEARCH and tool.is_run_by_client for tool in tools)
        toolset = cls()
        toolset.offered = toolset._translate(tools, "tools", None if can_search else False)
        return toolset

    def add(self, tools: list[ResponseTool], where: str, deferred: bool) -> list[Tool]:
        """Offer the tools that an input item brings, and return them."""
        added = self._translate(tools, where, deferred)
        self.offered = with_tools(self.offered, added)
        return added

    def names(self, reference: ResponseTool) -> list[str]:
        """The names of the functions that a reference to a tool or to a namespace stands for."""
        if reference.type == "namespace":
            calls = self.calls.items()
            return [name for name, call in calls if call.get("namespace") == reference.name]
        if reference.type == SEARCH:
            return [SEARCH] if SEARCH in self.calls else []
        name = function_name(reference.namespace, reference.name)
        # `tool_choice` has no field for a namespace.
        inside = [key for key, call in self.calls.items() if call.get("name") == name]
        if inside and name not in self.calls:
            return inside
        return [name] if name else []

    def _translate(
        self,
        tools: list[ResponseTool],
        where: str,
        deferred: bool | None,
        namespace: ResponseTool | None = None,
    ) -> list[Tool]:
        """Flatten tools into functions. If `deferred` is None, each says whether it is."""
        functions: list[Tool] = []
        for number, tool in enumerate(tools):
            place = f"{where}[{number}]"
            if tool.type == "namespace":
                functions += self._translate(tool.tools or [], f"{place}.tools", deferred, tool)
            elif tool.is_run_by_client:
                # A namespace's description can be long, so only its first tool has it.
                preface = ""
                if namespace and not functions:
                    preface = namespace.description or ""
                is_deferred = bool(tool.defer_loading) if deferred is None else deferred
                owner = namespace.name if namespace else None
                functions.append(tool.neutral(place, owner, preface, is_deferred))
                self.calls[functions[-1].name] = _call_fields(tool, owner)
            # Without OpenAI's search, every tool is listed, so nothing is missing.
            elif tool.type != SEARCH:
                name = f"{tool.type} {tool.server_label}" if tool.server_label else tool.type
                self.missing.append(options.vendors_tool(place, name))
        return functions


def _call_fields(tool: ResponseTool, namespace: str | None) -> dict[str, Any]:
    if tool.type == SEARCH:
        return {"type": "tool_search_call", "execution": "client"}
    kind = "custom_tool_call" if tool.type == "custom" else "function_call"
    fields = {"type": kind, "name": tool.name}
    if namespace:
        fields["namespace"] = namespace
    return fields
