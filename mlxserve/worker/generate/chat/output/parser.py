"""Splits a reply into reasoning, text and tool calls as it arrives, in any format."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from regex import escape

from mlxserve.core.events import CallDelta, CallStarted, Delta, Output, ReasoningDelta
from mlxserve.core.request import Tools
from mlxserve.worker.generate.chat.formats import ANY_NAME, GAP, NAME, Format, Thinking
from mlxserve.worker.generate.chat.output.arguments import read_literal, read_pairs
from mlxserve.worker.generate.chat.output.scanner import EndedError, Scanner, Wait


@dataclass(frozen=True)
class Markup:
    """What to expect in one reply. By default, nothing but text."""

    thinking: Thinking | None = None
    # The prompt has opened the reasoning, or has closed it.
    thinking_open: bool = False
    thinking_over: bool = False
    format: Format | None = None
    tools: Tools = Tools()  # noqa: RUF009 (it is frozen)
    # A grammar shapes the answer, so nothing in it is markup.
    answer_is_bound: bool = False


class OutputParser:
    """`guided` says that the calls are written under a grammar."""

    def __init__(self, markup: Markup, choice: int = 0, guided: bool = False) -> None:
        self._markup = markup
        self._choice = choice
        self._guided = guided
        self._tools = {tool.name: tool for tool in markup.tools.offered}
        self._scanner = Scanner()
        self._events: list[Output] = []
        # White space is held back: next to markup it is layout, and is dropped.
        self._space = ""
        # What parts one of Harmony's messages from the text before it.
        self._gap, self._spoke = "", False
        self._reading = self._read()
        self.thinking = markup.thinking_open
        self.calls = 0
        # Nothing that the model could add is wanted.
        self.satisfied = False

    def feed(self, text: str, final: bool = False, cut: bool = False) -> list[Output]:
        self._scanner.text += text
        self._scanner.ended, self._scanner.cut = final, cut
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _read(self) -> Wait[None]:
        with contextlib.suppress(EndedError):
            yield from self._read_reply()
        if not self.thinking:
            self._emit(Delta, self._space)

    def _read_reply(self) -> Wait[None]:
        scanner, thinking, format = self._scanner, self._markup.thinking, self._markup.format
        bound = self._markup.answer_is_bound
        may_open = not (bound and self._markup.thinking_over)
        if thinking and (
            self.thinking or (may_open and (yield from scanner.take(thinking.opening)))
        ):
            yield from self._read_thought(thinking)

        calling = format and self._markup.tools.choice != "none"
        head = self._named(format.head) if format and calling else ""
        whole = format.whole if format and calling else ""
        headers = [thinking.opening, *thinking.headers] if thinking and thinking.headers else []
        patterns = list(filter(None, [head, whole, *headers]))
        # Only here may a call have no marker at its start.
        if head and (yield from scanner.peek(rf"\s*({head})")):
            if not (yield from scanner.peek(head)):
                yield from scanner.run(r"\s")
            yield from self._read_calls(head)
        elif bound:
            if headers:
                yield from scanner.take(headers[-1])
            yield from scanner.until("<", [], lambda text: self._emit(Delta, text))
        while not self.satisfied and (
            pattern := (yield from scanner.until("<[", patterns, self._say))
        ):
            if pattern == head:
                yield from self._read_calls(head)
            elif pattern == whole:
                yield from self._read_whole(whole)
            else:
                yield from scanner.take(pattern)
                if thinking and pattern == thinking.opening:
                    yield from self._read_thought(thinking)
                self._gap = "\n\n" * self._spoke

    def _read_thought(self, thinking: Thinking) -> Wait[None]:
        scanner, format, thought = self._scanner, self._markup.format, []

        def think(text: str) -> None:
            thought.append(text)
            self._say(text)

        self.thinking = True
        yield from scanner.run(r"\s")
        closing = yield from scanner.until(thinking.closer[0], [escape(thinking.closer)], think)
        self.thinking, self._space = False, ""
        if closing:
            yield from scanner.take(closing)
            yield from scanner.run(r"\n" if self._markup.answer_is_bound else r"\s")
        elif format and (end := format.closer.rpartition(GAP)[2]):
            # The model made its calls and stopped, and forgot to close its reasoning first.
            text = "".join(thought).rstrip()
            if text.endswith(end) and format.opener in text:
                scanner.text = text[text.index(format.opener) :]

    def _read_calls(self, head: str) -> Wait[None]:
        scanner, format = self._scanner, self._markup.format
        assert format
        while head and not self.satisfied and (match := (yield from scanner.take(head))):
            self._start_call(match["name"])
            if format.pairs and format.pairs.opening:
                tool = self._tools.get(match["name"])
                yield from read_pairs(scanner, self._argue, format.pairs, tool, self._guided)
            elif (yield from scanner.peek(r"\s*\{")):
                yield from read_literal(scanner, self._argue)
            else:
                self._argue("{}")
            for tail in format.tails:
                yield from scanner.drop(tail)
            self.satisfied = not self._markup.tools.parallel
            head = self._named(format.again)
        yield from scanner.run(r"\s")

    def _read_whole(self, pattern: str) -> Wait[None]:
        scanner, format = self._scanner, self._markup.format
        match = yield from scanner.peek(pattern)
        assert match and format and format.read_whole
        tools = [
            {"function": {"name": n, "parameters": t.parameters}} for n, t in self._tools.items()
        ]
        try:
            read = format.read_whole(match["body"], tools)
            calls = list(map(_checked, read if isinstance(read, list) else [read]))
        except Exception:
            calls = []
        if not calls:
            scanner.pass_on(1, self._say)
            return
        yield from scanner.take(pattern)
        self.satisfied = not self._markup.tools.parallel
        for name, arguments in calls[:1] if self.satisfied else calls:
            self._start_call(name)
            self._argue(arguments)
        yield from scanner.run(r"\s")

    def _named(self, pattern: str) -> str:
        """A call to a tool that does not exist is still a call: the agent will tell the model."""
        bare = self._markup.format and self._markup.format.bare
        names = "|".join(map(escape, self._tools)) if bare else ANY_NAME
        return pattern.replace(NAME, f"(?P<name>{names})")

    def _start_call(self, name: str) -> None:
        self.calls += 1
        self._space = ""
        self._events.append(CallStarted(self._choice, name))

    def _argue(self, text: str) -> None:
        self._emit(CallDelta, text)

    def _say(self, text: str) -> None:
        text = self._space + text
        body = text.rstrip() if self.thinking or self._markup.format else text
        self._space = text[len(body) :]
        if self.thinking:
            self._emit(ReasoningDelta, body)
        elif body:
            self._emit(Delta, self._gap + body)
            self._gap, self._spoke = "", True

    def _emit(self, kind: type[Delta | ReasoningDelta | CallDelta], text: str) -> None:
        if self._events and isinstance(last := self._events[-1], kind):
            self._events[-1] = replace(last, text=last.text + text)
        elif text:
            self._events.append(kind(self._choice, text))


def _checked(call: dict[str, Any]) -> tuple[str, str]:
    name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError("not a call")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # Half of a surrogate pair could not be sent.
    (name + text).encode()
    return name, text
