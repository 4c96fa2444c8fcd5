"""Renders messages into prompt text, through the checkpoint's chat template."""

import itertools
import json
import time
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateSyntaxError
from msgspec.structs import replace

from mlxserve.chat.detect.probe import text_part
from mlxserve.chat.formats import HARMONY_CHANNELS
from mlxserve.chat.output.parser import Markup
from mlxserve.chat.prompt import reasoning, rewrite
from mlxserve.chat.prompt.capabilities import TemplateCapabilities
from mlxserve.hub.checkpoint.files import broken
from mlxserve.protocol.errors import Fault, ServeError, describe, field_error
from mlxserve.protocol.parts import Media, Part, kind_of
from mlxserve.protocol.request import ChatPrompt, Message, Tool, ToolCall

# These would be taken as arguments of the renderer, and not as variables of the template.
_RESERVED = frozenset(
    {
        "chat_template",
        "conversation",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "tokenize",
        "tokenizer_kwargs",
        "tools",
        "truncation",
    }
)


class ChatTemplate:
    """A chat template, with each message converted to the form that it expects."""

    def __init__(self, capabilities: TemplateCapabilities) -> None:
        self._tokenizer = capabilities.tokenizer
        self.capabilities = capabilities

    def render(self, prompt: ChatPrompt, markers: Mapping[str, str]) -> tuple[str, list[Media]]:
        """Return the prompt, with a marker for each media part, and those parts in order."""
        if self._tokenizer.apply_template is None:
            raise ServeError(
                "this model has no chat template: use /v1/completions or `mlxserve run --raw`, "
                "or give it one with --chat-template",
                Fault.UNSUPPORTED,
                "messages",
            )
        reserved = sorted(_RESERVED & prompt.template_options.keys())
        if reserved:
            raise field_error("chat_template_kwargs", f"cannot set `{reserved[0]}`")
        capabilities = self.capabilities
        tools = [tool for tool in prompt.tools.offered if not tool.deferred]
        finished = prompt.messages[:-1] if prompt.continues else prompt.messages
        if prompt.tools.missing:
            finished = rewrite.with_instruction(finished, "\n".join(prompt.tools.missing))
        fitted = rewrite.fit(finished, tools, capabilities)
        options: dict[str, Any] = {"add_generation_prompt": True} | reasoning.template_options(
            prompt.reasoning, capabilities
        )
        # Llama 3.1 and 3.3 otherwise state a day in 2024.
        options["date_string"] = time.strftime("%d %b %Y")
        messages = [self._message(message, markers) for message in fitted]
        try:
            listed = tools if capabilities.lists_tools else []
            text = self._apply(messages, listed, options | prompt.template_options)
        except TemplateSyntaxError as error:
            cause = f"the chat template is not valid Jinja ({describe(error)})"
            raise broken(self._tokenizer.template_file, cause) from error
        except Exception as error:
            raise ServeError(
                f"the model's chat template rejected these messages ({describe(error)})",
                field="messages",
            ) from error
        if prompt.continues:
            begun = prompt.messages[-1]
            fitted.append(begun)
            end = self._own_ending(text, finished)
            text += self._before_prefilled_answer(end, begun) + flatten(begun.parts, markers)
        media = [part for message in fitted for part in message.parts if isinstance(part, Media)]
        return text, media

    def markup(self, prompt: ChatPrompt, text: str) -> Markup:
        """The markup to expect in the reply to this rendered prompt."""
        thinking = self.capabilities.thinking
        thinking_over = prompt.continues
        thinking_open = False
        if thinking and not prompt.continues:
            end = self._own_ending(text, prompt.messages)
            thinking_over = end.endswith((thinking.closer, thinking.answer or thinking.closer))
            thinking_open = not thinking_over and end.endswith(thinking.opener.strip())
        tools = prompt.tools
        if tools.choice == "required" and not self.capabilities.knows_tools:
            # A model that never learnt to call does not know when to stop, and repeats itself.
            tools = replace(tools, parallel=False)
        return Markup(
            thinking=thinking,
            thinking_open=thinking_open,
            thinking_over=thinking_over,
            answer=self.capabilities.replies.answer,
            format=self.capabilities.format if prompt.tools.offered else None,
            tools=tools,
        )

    def _own_ending(self, text: str, messages: list[Message]) -> str:
        """The prompt's end, if the template wrote it. A tag that a user typed is not markup."""
        text = text.rstrip()
        if self.capabilities.ends_with_message and messages:
            typed = "".join(part for part in messages[-1].parts if isinstance(part, str)).strip()
            if typed and text.endswith(typed):
                return ""
        return text

    def _apply(
        self, messages: list[dict[str, Any]], tools: list[Tool], options: dict[str, Any]
    ) -> str:
        """Run the template. If it raises on the tools' schemas, give it simpler ones."""
        apply = self._tokenizer.apply_template
        assert apply
        if not tools:
            return apply(messages, tools=self.capabilities.no_tools, tokenize=False, **options)
        try:
            definitions = list(map(rewrite.definition, tools))
            return apply(messages, tools=definitions, tokenize=False, **options)
        except Exception:
            definitions = [rewrite.definition(rewrite.simplified(tool)) for tool in tools]
            return apply(messages, tools=definitions, tokenize=False, **options)

    def _before_prefilled_answer(self, end: str, message: Message) -> str:
        """The text between the generation prompt and an answer that the client has begun.

        `end` is how the template has ended the prompt.
        """
        thinking = self.capabilities.thinking
        if thinking is None or end.endswith(thinking.closer):
            return "".join(self.capabilities.replies.answer.openers[:1])
        is_open = end.endswith(thinking.opener)
        if not is_open and not message.reasoning:
            return thinking.answer
        rest = (message.reasoning or "") + thinking.closer + thinking.separator
        rest += thinking.answer or "\n\n"
        return rest if is_open else thinking.opener + rest

    def _message(self, message: Message, markers: Mapping[str, str]) -> dict[str, Any]:
        capabilities, role = self.capabilities, message.role
        if role == "developer" and not capabilities.knows_developer:
            role = "system"
        if message.calls and message.reasoning and capabilities.thinking is HARMONY_CHANNELS:
            # Its template has one place for both, and raises if it is given the two.
            text = flatten(message.parts, markers)
            message = replace(message, parts=[], reasoning=f"{message.reasoning}\n{text}".strip())
        written = {"role": role, "content": self._content(message, markers)}
        if message.name is not None:
            written["name"] = message.name
        if message.reasoning is not None:
            written[capabilities.reasoning_key] = message.reasoning
        if message.calls:
            written["tool_calls"] = list(map(self._call, message.calls))
        if role == "tool":
            written["tool_call_id"] = message.call_id or ""
        return written

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments: Any = rewrite.arguments_of(call)
        if self.capabilities.wants_argument_text:
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _content(self, message: Message, markers: Mapping[str, str]) -> Any:
        kinds = set(map(kind_of, message.parts)) - {"text"}
        template_writes_them = all(
            self.capabilities.part_markers.get(kind) == markers[kind] for kind in kinds
        )
        # Few templates look for pictures in a tool's result, but all write its text.
        if not kinds or not template_writes_them or message.role == "tool":
            text = flatten(message.parts, markers)
            return [text_part(text)] if self.capabilities.needs_content_parts else text
        items = []
        for kind, group in itertools.groupby(message.parts, kind_of):
            if kind == "text":
                items.append(text_part(flatten(list(group), {})))
            else:
                items += [{"type": kind} for _ in group]
        return items


def flatten(parts: list[Part], markers: Mapping[str, str]) -> str:
    """Join parts into one string, with a marker for each media part."""
    return "".join(part if isinstance(part, str) else markers[kind_of(part)] for part in parts)
