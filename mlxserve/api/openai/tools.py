"""Chat completions' tools, and the ways that servers have of asking for structured output."""

from typing import Annotated

from msgspec import Meta, Struct

from mlxserve.api import options
from mlxserve.api.options import Choice, Schema, required, unsupported
from mlxserve.core.errors import ServeError
from mlxserve.core.request import Constraint, Tool, Tools

Choices = Annotated[list[str], Meta(min_length=1)]


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class ChatTool(Struct):
    type: str = "function"
    function: Function | None = None

    def neutral(self, where: str) -> list[Tool]:
        """A hosted tool, such as a web search, is skipped."""
        if self.type == "custom":
            raise unsupported(f"{where}.type", " as 'custom' here: use /v1/responses")
        if self.type != "function":
            return []
        if (own := self.function) is None:
            raise required(f"{where}.function")
        field = f"{where}.function.parameters"
        return [options.tool(field, own.name, own.description, own.parameters, own.strict)]


class Allowed(Struct):
    mode: Choice
    tools: list[ChatTool]


class NamedChoice(ChatTool):
    allowed_tools: Allowed | None = None


def neutral_tools(
    listed: list[ChatTool] | None, choice: Choice | NamedChoice | None, parallel: bool | None
) -> Tools:
    offered = [tool for n, each in enumerate(listed or []) for tool in each.neutral(f"tools[{n}]")]
    if not isinstance(choice, NamedChoice):
        return options.tools(offered, choice or "auto", [], parallel)
    if choice.allowed_tools:
        names = [each.function.name for each in choice.allowed_tools.tools if each.function]
        return options.tools(
            offered, choice.allowed_tools.mode if names else "none", names, parallel
        )
    if choice.function is None:
        raise required("tool_choice.function")
    return options.tools(offered, "required", [choice.function.name], parallel=False)


class NamedSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    type: str = "text"
    json_schema: NamedSchema | None = None
    # llama-server's place for it.
    schema: Schema | None = None

    def neutral(self) -> Constraint | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        return options.json_format("response_format", self.type, schema, "json_schema.schema")


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's."""

    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None

    def neutral(self, prefix: str) -> list[Constraint]:
        schema = {"type": "object"} if self.json_object else self.json
        found = [
            Constraint(f"{prefix}json", "json", schema),
            Constraint(f"{prefix}regex", "regex", self.regex),
            Constraint(f"{prefix}choice", "choice", self.choice),
            Constraint(f"{prefix}grammar", "grammar", self.grammar or None),
        ]
        return [each for each in found if each.value is not None]


def only_one(constraints: list[Constraint]) -> Constraint | None:
    if len(constraints) > 1:
        first, second = (each.where for each in constraints[:2])
        raise ServeError(f"`{first}` and `{second}` cannot be used together", field=second)
    return constraints[0] if constraints else None
