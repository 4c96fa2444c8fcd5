"""Splits a reply into reasoning, text and tool calls as it arrives, in any format."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from regex import escape

from mlxserve.chat.formats import (
    ANY_NAME,
    NAME,
    OPTIONAL_NEWLINE,
    AnswerFormat,
    Format,
    ReasoningFormat,
)
from mlxserve.chat.output.arguments import PairReader, read_literal
from mlxserve.chat.output.examples import Examples
from mlxserve.chat.output.scanner import Scanner, TruncatedError, Waiting
from mlxserve.protocol.events import CallDelta, CallStarted, Delta, Output, ReasoningDelta
from mlxserve.protocol.request import Tool, Tools


@dataclass(frozen=True)
class Markup:
    """The markup to expect in one reply. By default there is none."""

    thinking: ReasoningFormat | None = None
    # The prompt has opened the reasoning.
    thinking_open: bool = False
    # The prompt has closed the reasoning, or has begun the answer.
    thinking_over: bool = False
    answer: AnswerFormat = AnswerFormat()  # noqa: RUF009 (it is frozen)
    format: Format | None = None
    tools: Tools = Tools()  # noqa: RUF009 (it is frozen)
    # A grammar constrains the answer, so nothing in it is markup.
    answer_is_bound: bool = False

    def message_headers(self) -> list[str]:
        """The patterns that start a message, where a reply is a series of them."""
        if self.thinking and self.thinking.headers:
            return [self.thinking.opening, *self.thinking.headers]
        return []

    def first_characters(self) -> str:
        """Every character with which markup may start in the middle of an answer."""
        marks = [*self.answer.closers, self.answer.end]
        if self.format and not self.format.opener:
            marks.append(self.format.separator)
        elif self.format and not self.format.bare:
            marks.append(self.format.opener)
        return "<[" + "".join(mark[0] for mark in marks if mark[:1].strip())


class OutputParser:
    """The streaming parser for one choice. How its text is split changes nothing.

    `guided` says that the calls are generated under a grammar.
    """

    def __init__(self, markup: Markup, choice: int = 0, guided: bool = False) -> None:
        self._markup = markup
        self._choice = choice
        self._guided = guided
        self._tools = {tool.name: tool for tool in markup.tools.offered}
        self._scanner = Scanner()
        self._events: list[Output] = []
        # White space is held back: next to markup it is layout, and is dropped.
        self._pending_space = ""
        # What separates one of Harmony's messages from the text before it.
        self._paragraph_break = ""
        self._has_text = False
        self._coroutine = self._read()
        self.thinking = markup.thinking_open
        self.calls = 0
        # Set once the reply has all the calls that the request allows, or has ended in text.
        self.satisfied = False

    def feed(self, text: str, final: bool = False, truncated: bool = False) -> list[Output]:
        """Add text, and return the events that it completes."""
        self._scanner.text += text
        self._scanner.ended = final
        self._scanner.truncated = truncated
        next(self._coroutine, None)
        events = self._events
        self._events = []
        return events

    def _read(self) -> Waiting[None]:
        with contextlib.suppress(TruncatedError):
            yield from self._read_reply()
        if not self.thinking:
            self._emit(Delta, self._pending_space)

    def _read_reply(self) -> Waiting[None]:
        scanner, markup = self._scanner, self._markup
        if markup.thinking:
            yield from self._read_first_reasoning(markup.thinking)
        head = fallback = ""
        if markup.format and markup.tools.choice != "none":
            head = self._with_name_group(markup.format.head)
            fallback = markup.format.fallback
        # Only here may a call have no marker at its start.
        if head and (yield from scanner.peek(rf"\s*({head})")):
            if not (yield from scanner.peek(head)):
                yield from scanner.run(r"\s")
            yield from self._read_calls(head)
        else:
            yield from self._read_answer_opener()
            if markup.answer_is_bound:
                yield from self._read_constrained_answer()
        yield from self._read_text_and_calls(head, fallback)

    def _read_first_reasoning(self, thinking: ReasoningFormat) -> Waiting[None]:
        """Read the reasoning that the reply starts with, if it has any."""
        scanner, markup = self._scanner, self._markup
        if self.thinking:
            yield from self._read_reasoning(thinking)
        elif markup.answer_is_bound and markup.thinking_over:
            # The grammar applies from the first token, so a tag here is part of the answer.
            return
        elif (yield from scanner.take(thinking.opening)):
            yield from self._read_reasoning(thinking)
        elif thinking.lone_closer:
            yield from scanner.take(rf"\s*{escape(thinking.closer)}")

    def _read_answer_opener(self) -> Waiting[None]:
        thinking, answer = self._markup.thinking, self._markup.answer
        if not answer.openers:
            return
        separator = escape(thinking.separator) if thinking else ""
        openers = "|".join(escape(opener.lstrip()) for opener in answer.openers)
        yield from self._scanner.take(rf"({separator})?\s*({openers})")

    def _read_constrained_answer(self) -> Waiting[None]:
        """Read all the rest as text, after its message's header."""
        headers = self._markup.message_headers()
        if headers:
            yield from self._scanner.take(headers[-1])
        yield from self._scanner.until("<", [], lambda text: self._emit(Delta, text))

    def _read_text_and_calls(self, head: str, fallback: str) -> Waiting[None]:
        """Read to the reply's end. `head` and `fallback` are empty if no call is expected."""
        scanner, markup = self._scanner, self._markup
        headers = markup.message_headers()
        closers = [escape(closer) for closer in markup.answer.closers]
        end = escape(markup.answer.end)
        patterns = [pattern for pattern in (head, fallback, *headers, *closers, end) if pattern]
        starts = markup.first_characters()
        while not self.satisfied:
            pattern = yield from scanner.until(starts, patterns, self._emit_text)
            if not pattern:
                return
            if pattern == head:
                yield from self._read_calls(head)
            elif pattern == fallback:
                yield from self._read_fallback(fallback)
            else:
                yield from scanner.take(pattern)
                self.satisfied = pattern == end
                if markup.thinking and pattern == markup.thinking.opening:
                    yield from self._read_reasoning(markup.thinking)
                elif pattern not in headers:
                    self._pending_space = ""
                    yield from scanner.run(r"\s")
                if self._has_text:
                    self._paragraph_break = "\n\n"

    def _read_reasoning(self, thinking: ReasoningFormat) -> Waiting[None]:
        scanner, format = self._scanner, self._markup.format
        reasoning = []

        def emit_reasoning(text: str) -> None:
            reasoning.append(text)
            self._emit_text(text)

        self.thinking = True
        yield from scanner.run(r"\s")
        closing = yield from scanner.until(
            thinking.closer[0], [escape(thinking.closer)], emit_reasoning
        )
        self.thinking = False
        self._pending_space = ""
        if closing:
            yield from scanner.take(closing)
            yield from scanner.run(r"\n" if self._markup.answer_is_bound else r"\s")
        elif format:
            # The model may have made its calls and stopped, without closing its reasoning first.
            end = (format.closer + format.terminator).split(OPTIONAL_NEWLINE)[-1]
            text = "".join(reasoning).rstrip()
            if end and text.endswith(end) and format.opener in text:
                scanner.text = text[text.index(format.opener) :]

    def _read_calls(self, head: str) -> Waiting[None]:
        scanner, format = self._scanner, self._markup.format
        assert format
        while head and not self.satisfied:
            match = yield from scanner.take(head)
            if not match:
                break
            self._start_call(match["name"])
            yield from self._read_arguments(format, self._tools.get(match["name"]))
            for tail in format.tails:
                yield from scanner.drop(tail)
            self.satisfied = not self._markup.tools.parallel
            head = self._with_name_group(format.next_head)
        for tail in format.last_tails:
            yield from scanner.drop(tail)
        yield from scanner.run(r"\s")

    def _read_arguments(self, format: Format, tool: Tool | None) -> Waiting[None]:
        scanner = self._scanner
        if format.pairs and format.pairs.opening:
            yield from PairReader(scanner, self._emit_arguments, format, tool, self._guided).read()
        elif (yield from scanner.peek(r"\s*\{")):
            examples = Examples.of(format, self._guided)
            yield from read_literal(scanner, self._emit_arguments, examples)
        else:
            self._emit_arguments("{}")

    def _read_fallback(self, pattern: str) -> Waiting[None]:
        """Parse a call that cannot be streamed. If it is invalid, it stays text."""
        scanner, format = self._scanner, self._markup.format
        match = yield from scanner.peek(pattern)
        assert match and format and format.parse_fallback
        tools = [
            {"function": {"name": name, "parameters": tool.parameters}}
            for name, tool in self._tools.items()
        ]
        try:
            parsed = format.parse_fallback(match["body"], tools)
            if not isinstance(parsed, list):
                parsed = [parsed]
            calls = [_validate_call(call) for call in parsed]
        except Exception:
            calls = []
        if not calls:
            scanner.emit_prefix(1, self._emit_text)
            return
        yield from scanner.take(pattern)
        if not self._markup.tools.parallel:
            self.satisfied = True
            calls = calls[:1]
        for name, arguments in calls:
            self._start_call(name)
            self._emit_arguments(arguments)
        yield from scanner.run(r"\s")

    def _with_name_group(self, pattern: str) -> str:
        """Replace NAME with a group that captures the tool's name.

        A call to an unknown tool is still a call, since the agent will tell the model.
        """
        names = ANY_NAME
        if self._markup.format and self._markup.format.bare:
            # With no marker, only a known name tells a call from text.
            names = "|".join(map(escape, self._tools))
        return pattern.replace(NAME, f"(?P<name>{names})")

    def _start_call(self, name: str) -> None:
        self.calls += 1
        self._pending_space = ""
        self._events.append(CallStarted(self._choice, name))

    def _emit_arguments(self, text: str) -> None:
        self._emit(CallDelta, text)

    def _emit_text(self, text: str) -> None:
        text = self._pending_space + text
        body = text
        if self.thinking or self._markup.format:
            body = text.rstrip()
        self._pending_space = text[len(body) :]
        if self.thinking:
            self._emit(ReasoningDelta, body)
        elif body:
            self._emit(Delta, self._paragraph_break + body)
            self._paragraph_break = ""
            self._has_text = True

    def _emit(self, kind: type[Delta | ReasoningDelta | CallDelta], text: str) -> None:
        """Queue an event, merged into the previous one if that is of the same kind."""
        last = self._events[-1] if self._events else None
        if isinstance(last, kind):
            self._events[-1] = replace(last, text=last.text + text)
        elif text:
            self._events.append(kind(self._choice, text))


def _validate_call(call: dict[str, Any]) -> tuple[str, str]:
    """A parsed call's name and JSON arguments. Raises if it is malformed."""
    name = call["name"]
    arguments = call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError("not a call")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # Raises on a lone surrogate, which could not be sent.
    (name + text).encode()
    return name, text
