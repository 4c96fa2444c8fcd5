"""Detects what a chat template supports, by rendering small probe conversations."""

from collections.abc import Collection
from functools import cached_property
from typing import get_args

from mlxserve.chat.detect.choose import mentioned_format, written_format
from mlxserve.chat.detect.probe import (
    ANSWERED,
    ASKED,
    CALL,
    FIRST,
    LISTED,
    RESULT,
    SECOND,
    SECOND_CALL,
    TOOLS,
    TemplateProbe,
    text_part,
)
from mlxserve.chat.detect.replies import TemplateReplies
from mlxserve.chat.formats import (
    FORMATS,
    HARMONY_CHANNELS,
    Format,
    ReasoningFormat,
)
from mlxserve.models.tokenizer import Tokenizer
from mlxserve.protocol.request import Effort

_BEFORE, _AFTER = "ProbeBefore", "ProbeAfter"


class TemplateCapabilities(TemplateProbe):
    """The features of one chat template, each probed when it is first needed.

    `end_tokens` are those that the checkpoint lists as ending a reply.
    """

    def __init__(
        self, tokenizer: Tokenizer, tool_format: str = "auto", end_tokens: Collection[int] = ()
    ) -> None:
        super().__init__(tokenizer)
        self._source = tokenizer.template_source
        self._configured_format = FORMATS.get(tool_format)
        self._listed_ends = frozenset(end_tokens)

    @cached_property
    def replies(self) -> TemplateReplies:
        pieces = map(self.tokenizer.piece, self._listed_ends & self.tokenizer.added_tokens)
        return TemplateReplies(self, [piece.decode(errors="replace").strip() for piece in pieces])

    @cached_property
    def part_markers(self) -> dict[str, str]:
        """The marker for each kind of media part that it keeps in place among the text."""
        markers = {}
        for kind in ("image", "video", "audio"):
            items = [text_part(_BEFORE), {"type": kind}, text_part(_AFTER)]
            text = self.render([{"role": "user", "content": items}])
            between, found, _ = text.partition(_BEFORE)[2].partition(_AFTER)
            # A template for strings prints the list as Python would.
            if found and between.strip() and "'type'" not in between:
                markers[kind] = between.strip()
        return markers

    @cached_property
    def knows_developer(self) -> bool:
        return self._has_literal("developer")

    @cached_property
    def takes_system(self) -> bool:
        return self._keeps_in_order("system", "user") or not self._keeps_in_order("user")

    @cached_property
    def takes_later_system(self) -> bool:
        return self._keeps_in_order("system", "system", "user", "assistant", "system", "user")

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._keeps_in_order("user", "user", "assistant", "assistant", "user")

    @cached_property
    def takes_assistant_first(self) -> bool:
        return self._keeps_in_order("assistant", "user") or not self._keeps_in_order("user")

    @cached_property
    def needs_user(self) -> bool:
        """Whether a conversation must hold a user's message."""
        alone = self._keeps_in_order("system") and self._keeps_in_order("system", "assistant")
        with_tools = not self.lists_tools or self.render([self.message("system", ASKED)], TOOLS)
        return not (alone and with_tools) and self._keeps_in_order("user")

    @cached_property
    def ends_with_message(self) -> bool:
        """Whether it writes nothing but white space after a user's last message."""
        text = self.render([self.message("user", ASKED)], add_generation_prompt=True)
        return text.rstrip().endswith(ASKED)

    @cached_property
    def takes_empty_assistant(self) -> bool:
        turns = [("user", "Hello"), ("assistant", ""), ("user", "Hello")]
        return bool(self.render([self.message(*turn) for turn in turns]))

    @cached_property
    def writes_text_with_calls(self) -> bool:
        exchange = self.exchange(extra=self.message("assistant", ANSWERED))
        return ANSWERED in self.render(exchange, TOOLS)

    @cached_property
    def takes_user_after_tool(self) -> bool:
        return _AFTER in self.render([*self.exchange(), self.message("user", _AFTER)], TOOLS)

    @cached_property
    def lists_tools(self) -> bool:
        """Whether it renders tool definitions, and we know its call format."""
        return LISTED in self._listing and self.knows_tools

    @cached_property
    def knows_tools(self) -> bool:
        """Whether we know a call format that its model has learnt."""
        configured = self._configured_format and LISTED in self._listing
        return bool(configured or self._native_format)

    @cached_property
    def writes_calls(self) -> bool:
        """Whether it renders tool calls and their results."""
        text = self.render(self.exchange(), TOOLS)
        return self.knows_tools and FIRST in text and RESULT in text

    @cached_property
    def writes_parallel_calls(self) -> bool:
        return SECOND in self.render(self.exchange([CALL, SECOND_CALL]), TOOLS)

    @cached_property
    def reasoning_switch(self) -> str:
        """The variable that turns reasoning on and off. DeepSeek's and Kimi's is `thinking`."""
        on, off = (
            self.render([self.message("user", ASKED)], add_generation_prompt=True, thinking=value)
            for value in (True, False)
        )
        if on and off and on != off:
            return "thinking"
        return "enable_thinking"

    @cached_property
    def efforts(self) -> dict[Effort, str]:
        """Its word for each `reasoning_effort` that it takes. Some raise on any other."""
        if "reasoning_effort" not in self._source:
            return {}
        words: dict[Effort, str] = {level: level for level in get_args(Effort)}
        if self._has_literal("no_think"):
            words["none"] = "no_think"
        named = {level: word for level, word in words.items() if self._has_literal(word)}
        if len(named) > 1:
            return named
        # It names no levels to choose from, so it gets the usual three.
        return {"low": "low", "medium": "medium", "high": "high"}

    @cached_property
    def format(self) -> Format:
        """The tool-call format. If the model's is unknown, it is told to use Hermes's."""
        return self._configured_format or self._native_format or FORMATS["hermes"]

    @cached_property
    def thinking(self) -> ReasoningFormat | None:
        """The markup of its reasoning."""
        if self._configured_format is FORMATS["harmony"]:
            return HARMONY_CHANNELS
        return self.replies.thinking

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a chat's reply. Not every checkpoint lists them all."""
        described = {self.tokenizer.find(name) for name in self.format.end_tokens}
        found = {token for token in described if token is not None}
        return self._listed_ends | self.replies.end_tokens | found

    @cached_property
    def _native_format(self) -> Format | None:
        if self.replies.calls([CALL]):
            return written_format(self.replies, self.tokenizer)
        if LISTED in self._listing:
            return mentioned_format(self._listing, self.tokenizer)
        return None

    @cached_property
    def _listing(self) -> str:
        return self.render([self.message("user", ASKED)], TOOLS)

    def _keeps_in_order(self, *roles: str) -> bool:
        """Whether messages with these roles are all rendered, in order."""
        text = self.render(
            [self.message(role, f"Probe{index}") for index, role in enumerate(roles)]
        )
        places = [text.find(f"Probe{index}") for index in range(len(roles))]
        return places == sorted(places) and places[0] >= 0

    def _has_literal(self, word: str) -> bool:
        return f"'{word}'" in self._source or f'"{word}"' in self._source
