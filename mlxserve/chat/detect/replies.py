"""What a template writes for an assistant's turn, which is what its model has learnt to generate.

A turn is cut out of a rendering by comparing that with the generation prompt, and with other turns.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

from regex import escape

from mlxserve.chat.detect.affixes import atoms, shared_end, shared_start
from mlxserve.chat.detect.probe import (
    ANSWERED,
    ASKED,
    CALL,
    FIRST,
    REASONED,
    RESULT,
    TOOLS,
    VALUE,
    Call,
    Json,
    TemplateProbe,
)
from mlxserve.chat.formats import TAG, THINKING, AnswerFormat, ReasoningFormat


class TemplateReplies:
    """The markup of one template's replies: around reasoning, an answer and calls, and their end.

    `listed_ends` are the tokens, as text, that the checkpoint itself lists as ending a reply.
    """

    def __init__(self, probe: TemplateProbe, listed_ends: Collection[str] = ()) -> None:
        self._probe = probe
        self._tokenizer = probe.tokenizer
        self._listed_ends = listed_ends
        self._question = probe.message("user", ASKED)
        self._answer = probe.message("assistant", ANSWERED)

    @cached_property
    def thinking(self) -> ReasoningFormat | None:
        """The reasoning's markup, with the header of the answer that follows it."""
        tags = self._reasoning_tags
        if tags is None or tags.headers:
            return tags
        opener = "".join(self._answer_openers[:1])
        separator = ""
        between = self._reasoned_turn.partition(REASONED)[2].partition(ANSWERED)[0]
        if opener and tags.closer in between:
            # The reply may be a series of messages, as Harmony's is.
            separator = between.partition(tags.closer)[2].removesuffix(opener).strip()
        headers = []
        if separator:
            headers = [tags.closer, *(separator + opener for opener in self._answer_openers)]
        in_prompt = tags.opener in self._generation_prompt or tags.closer in self._generation_prompt
        return replace(
            tags,
            answer=opener,
            separator=separator,
            headers=tuple(map(escape, headers)),
            lone_closer=not in_prompt and self._plain_turn.lstrip().startswith(tags.closer),
        )

    @cached_property
    def answer(self) -> AnswerFormat:
        closer = self._answer_ending[0].strip()
        after_text = shared_start(closer, self._text_and_call_turn.partition(ANSWERED)[2].lstrip())
        closers = [text for text in (closer, after_text) if self._leading_marker(text)]
        end = ""
        if self._answer_ends and not any(map(self._is_token, self._answer_ends)):
            end = self._answer_ends[0]
        return AnswerFormat(self._answer_openers, tuple(dict.fromkeys(closers)), end)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens with which it ends an answer, or a turn of calls."""
        ends = list(self._answer_ends)
        calls = self.calls([CALL])
        if calls:
            exchange = self._after_question(self._probe.exchange())
            following = exchange.partition(calls)[2].partition(RESULT)[0]
            ends.append(self._leading_marker(following.lstrip()))
        found = (self._tokenizer.find(end) for end in ends if self._may_end_reply(end))
        return frozenset(token for token in found if token is not None)

    def calls(self, calls: Sequence[Call]) -> str:
        """The text of these calls, without what surrounds every turn. Empty if it writes none."""
        text = self._without_reasoning(self._turn(self._probe.exchange(calls)[1]))
        separator = self.thinking.separator if self.thinking else ""
        for opener, closer in product(self._answer_openers, self.answer.closers):
            # An empty answer may come first.
            text = text.removeprefix(opener + closer + separator)
        first_name, _ = calls[0]
        start = text.find(first_name)
        if start < 0:
            return ""
        return self._without_turn_end(text, start).rstrip()

    def _without_turn_end(self, text: str, start: int) -> str:
        """Cut a turn of calls before the marker that ends it, which comes after `start`."""
        markers = [end for end in (*self._answer_ends, *self._listed_ends) if end]
        places = [text.find(marker, start) for marker in markers if marker in text[start:]]
        if places:
            return text[: min(places)]
        answer_ending = self._plain_turn.partition(ANSWERED)[2]
        shared = shared_end(text, answer_ending)
        if shared.strip() or not self._leading_marker(answer_ending.strip()):
            return text.removesuffix(shared)
        # Calls end their turn with a token of their own.
        *rest, last = atoms(text.rstrip())
        if TAG.fullmatch(last):
            return "".join(rest)
        return text

    @cached_property
    def _reasoning_tags(self) -> ReasoningFormat | None:
        """The tags that it writes around reasoning, or else those in its source or vocabulary."""
        derived = self._derived_tags()
        if derived:
            # Where the tags are a known family's, its description says more.
            for tags in THINKING.values():
                if (
                    tags.closer in self._reasoned_turn
                    and tags.opener in self._generation_prompt + self._reasoned_turn
                ):
                    return tags
            return derived
        for marker, tags in THINKING.items():
            if marker in self._tokenizer.template_source:
                return tags
        for marker, tags in THINKING.items():
            if self._is_token(marker):
                return tags
        return None

    def _derived_tags(self) -> ReasoningFormat | None:
        opener, _, rest = self._reasoned_turn.partition(REASONED)
        between, answered, _ = rest.partition(ANSWERED)
        closer = self._leading_marker(between.lstrip())
        if not answered or not closer:
            return None
        plain = self._after_question([self._question, self._answer]).partition(ANSWERED)[0]
        if not opener.strip():
            # The generation prompt has opened the reasoning.
            shared = shared_start(self._generation_prompt, self._reasoned_after_question)
            opener = self._generation_prompt.removeprefix(shared).strip()
            if not opener or closer in opener:
                opener = "".join(TAG.findall(shared)[-1:])
        opener = opener.strip("\n")
        opens_every_turn = opener in plain and closer not in plain
        if opens_every_turn or not opener:
            return None
        return ReasoningFormat(opener, closer)

    @cached_property
    def _answer_openers(self) -> tuple[str, ...]:
        """What comes before an answer, and before text beside a call if that differs."""
        opener = _before(ANSWERED, self._without_reasoning(self._plain_turn))
        if not opener.strip():
            return ()
        beside_call = _before(ANSWERED, self._without_reasoning(self._text_and_call_turn))
        if beside_call.strip() and beside_call != opener:
            return opener, beside_call
        return (opener,)

    @cached_property
    def _answer_ending(self) -> tuple[str, str]:
        """What follows the last answer of a conversation: its closer, and the end of the turn."""
        ending = self._plain_turn.partition(ANSWERED)[2]
        if not self._leading_marker(ending.lstrip()):
            return "", ""
        position = 0
        while position < len(ending):
            marker = self._leading_marker(ending[position:])
            if self._may_end_reply(marker):
                return ending[:position], marker
            position += len(marker) or 1
        return ending, ""

    @cached_property
    def _answer_ends(self) -> list[str]:
        """The markers that end an answer. Some templates write one only before the next turn."""
        continued = self._after_question([self._question, self._answer, self._question])
        following = self._leading_marker(continued.partition(ANSWERED)[2].lstrip())
        return list(filter(self._may_end_reply, (self._answer_ending[1], following)))

    def _may_end_reply(self, marker: str) -> bool:
        """Whether this marker is never written in the middle of a reply."""
        return bool(marker) and (marker in self._listed_ends or marker not in self._inner_markup)

    @cached_property
    def _inner_markup(self) -> str:
        """All the markup that it writes in the middle of a reply, joined."""
        markup = ""
        if REASONED in self._reasoned_turn:
            markup += self._reasoned_turn.rpartition(ANSWERED)[0]
        tags = self._reasoning_tags
        if tags:
            markup += tags.opener + tags.closer + tags.separator + tags.answer
        markup += self._turn(self._probe.exchange()[1]).rpartition(VALUE)[0]
        after_text = self._text_and_call_turn.partition(ANSWERED)[2]
        header = shared_start(
            self._generation_prompt, self._after_question(self._probe.exchange()[:2])
        )
        # With a header there, the template gives the text and the call a turn each.
        if header not in after_text:
            markup += after_text
        return markup

    def _leading_marker(self, text: str) -> str:
        """The added token or the tag that this text starts with, if any."""
        token = self._tokenizer.leading_added_token(text).strip()
        if token:
            return token
        tag = TAG.match(text)
        return tag[0] if tag else ""

    def _is_token(self, text: str) -> bool:
        return self._tokenizer.find(text) is not None

    def _without_reasoning(self, turn: str) -> str:
        """Remove the empty reasoning that a turn may start with."""
        tags = self._reasoning_tags
        if tags:
            for tag in (tags.opener, tags.closer):
                if turn.lstrip().startswith(tag.lstrip()):
                    turn = turn.lstrip().removeprefix(tag.lstrip()).lstrip()
        return turn.lstrip("\n")

    @cached_property
    def _plain_turn(self) -> str:
        return self._turn(self._answer)

    @cached_property
    def _reasoned_turn(self) -> str:
        return self._turn(self._answer | {self._probe.reasoning_key: REASONED})

    @cached_property
    def _reasoned_after_question(self) -> str:
        answer = self._answer | {self._probe.reasoning_key: REASONED}
        return self._after_question([self._question, answer])

    @cached_property
    def _text_and_call_turn(self) -> str:
        """A turn with text and a call, up to the tool's name."""
        turn = self._turn(self._probe.exchange(extra=self._answer)[1])
        return _before(FIRST, turn)

    @cached_property
    def _generation_prompt(self) -> str:
        return self._after_question([self._question], add_generation_prompt=True)

    def _turn(self, message: Json) -> str:
        """The rendering of this reply, from where the model would begin to generate it."""
        text = self._after_question([self._question, message])
        start = shared_start(self._generation_prompt, text)
        if start != self._generation_prompt:
            # The generation prompt adds something: the start of reasoning, or instructions.
            other = self._after_question([self._question, self._probe.message("assistant", RESULT)])
            header = "".join(other.partition(RESULT)[0].rpartition(self._prompt_end)[:2])
            if text.startswith(header) and len(header) > len(start):
                start = header
        return text.removeprefix(start)

    @property
    def _prompt_end(self) -> str:
        return "".join(atoms(self._generation_prompt.rstrip())[-1:]) or RESULT

    def _after_question(self, messages: list[Json], **options: bool) -> str:
        text = self._probe.render(messages, self._tools, enable_thinking=True, **options)
        return text.partition(ASKED)[2]

    @cached_property
    def _tools(self) -> list[Json] | None:
        return TOOLS if self._probe.render([self._question], TOOLS) else None


def _before(word: str, text: str) -> str:
    """The text before this word, or nothing if the word is not in it."""
    before, found, _ = text.partition(word)
    return before if found else ""
