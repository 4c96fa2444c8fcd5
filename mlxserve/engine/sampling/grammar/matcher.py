"""One sequence's grammar and thinking budget, as a bitmask over its next token."""

import contextlib
import copy
from typing import Self

from cachetools import LRUCache
from llguidance import LLMatcher, LLTokenizer

from mlxserve.chat.output.parser import Markup
from mlxserve.chat.prompt.capabilities import TemplateCapabilities
from mlxserve.engine.sampling.grammar.rules import ReplyGrammar, grammar
from mlxserve.engine.sampling.grammar.validation import cause_of, parser_limits
from mlxserve.engine.sampling.grammar.vocabulary import vocabulary
from mlxserve.models.tokenizer import Tokenizer
from mlxserve.protocol.errors import Fault, ServeError, field_error
from mlxserve.protocol.request import Constraint
from mlxserve.system.input_queue import yielding

_CACHED_GRAMMARS = 16


class _ThinkingBudget:
    """Counts reasoning tokens, and forces the closing tag once the budget is spent."""

    def __init__(self, markup: Markup, tokens: int, tokenizer: Tokenizer) -> None:
        assert markup.thinking
        self._opener = markup.thinking.opener.encode()
        self._closer = markup.thinking.closer.encode()
        ending = markup.thinking.closer + markup.thinking.separator
        if not markup.format:
            # With no call to choose instead, the answer's header is forced too.
            ending += markup.thinking.answer
        self._ending = tokenizer.encode_within(ending)
        self._piece = tokenizer.piece
        self._remaining = tokens
        self._thinking = markup.thinking_open
        self._recent = b""
        self._forced = 0
        self.finished = False

    @property
    def forced_token(self) -> int | None:
        """The token that must come next, if any."""
        if self.finished or not self._thinking or self._remaining > 0:
            return None
        # A character that has been begun gets up to three more tokens.
        is_mid_character = self._recent.decode(errors="replace").endswith("\ufffd")
        if is_mid_character and self._remaining > -3:
            return None
        return self._ending[self._forced]

    def accept(self, token: int) -> None:
        if token == self.forced_token:
            self._forced += 1
            self.finished = self._forced == len(self._ending)
            return
        self._recent += self._piece(token)
        if self._thinking:
            self._remaining -= 1
            self.finished = self._closer in self._recent
            self._recent = self._recent[-len(self._closer) :]
        else:
            start = self._recent.lstrip()
            self._thinking = start.startswith(self._opener)
            self.finished = not self._thinking and not self._opener.startswith(start)


class GrammarMatcher:
    """Tracks one sequence through its grammar.

    `mask` has a bit set for each token that may come next, or is None if any may.
    """

    def __init__(
        self,
        rules: ReplyGrammar | None,
        matcher: LLMatcher | None,
        budget: _ThinkingBudget | None,
        where: str,
    ) -> None:
        self.rules = rules
        self._matcher = matcher
        self._budget = budget
        self._where = where
        self._forced: list[int] | None = None
        self.mask = self._next_mask()

    @property
    def binding(self) -> bool:
        """Whether it may still restrict a token."""
        return bool(self._matcher or self._budget)

    def accept(self, token: int) -> None:
        """Advance past a sampled token, and compute the next mask."""
        if self._matcher:
            self._matcher.consume_token(token)
        if self._budget:
            self._budget.accept(token)
            if self._budget.finished:
                self._budget = None
        self.mask = self._next_mask()
        self._forced = None

    def forced_tokens(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        if self._forced is None:
            self._forced = self._matcher.compute_ff_tokens() if self._matcher else []
        return self._forced

    def masks_along(self, drafts: list[int]) -> list[bytes | None]:
        """The mask now, and after each draft token up to the first that the grammar forbids."""
        masks = [self.mask]
        ahead = self.copy()
        with contextlib.suppress(ServeError):
            for token in drafts:
                mask = masks[-1]
                if mask and not _allows(mask, token):
                    break
                ahead.accept(token)
                masks.append(ahead.mask)
        return masks

    def copy(self) -> Self:
        clone = copy.copy(self)
        if self._matcher:
            clone._matcher = self._matcher.deep_copy()
        clone._budget = copy.copy(self._budget)
        return clone

    def _next_mask(self) -> bytes | None:
        matcher = self._matcher
        forced = self._budget.forced_token if self._budget else None
        # A grammar first has the model finish a character that it has begun.
        if forced is not None and (matcher is None or matcher.validate_tokens([forced])):
            return _mask_of_only(forced)
        if matcher is None:
            return None
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            cause = f"cannot be enforced: {cause_of(matcher.get_error())}"
            raise field_error(self._where, cause, Fault.UNSUPPORTED)
        return mask


def _allows(mask: bytes, token: int) -> bool:
    index, bit = divmod(token, 8)
    return index < len(mask) and bool(mask[index] & (1 << bit))


def _mask_of_only(token: int) -> bytes:
    index, bit = divmod(token, 8)
    return bytes(index) + bytes([1 << bit])


class GrammarCompiler:
    """Compiles one model's grammars, and caches them, since an agent repeats its own."""

    def __init__(self, tokenizer: Tokenizer, capabilities: TemplateCapabilities) -> None:
        self._tokenizer = tokenizer
        self._capabilities = capabilities
        self._vocabularies: dict[frozenset[int], LLTokenizer] = {}
        self._compiled: LRUCache[tuple[str, frozenset[int]], LLMatcher]
        self._compiled = LRUCache(_CACHED_GRAMMARS)

    def make(
        self,
        markup: Markup,
        constraint: Constraint | None,
        budget: int | None,
        end_tokens: frozenset[int],
    ) -> GrammarMatcher | None:
        """A new matcher for one reply, or None if the reply is unconstrained."""
        thinking_budget = None
        if budget is not None and markup.thinking and not markup.thinking_over:
            thinking_budget = _ThinkingBudget(markup, budget, self._tokenizer)
        rules = grammar(markup, constraint)
        matcher = self._matcher(rules.text, end_tokens) if rules else None
        where = constraint.where if constraint else "tools"
        if matcher is None and thinking_budget is None:
            return None
        return GrammarMatcher(rules, matcher, thinking_budget, where)

    def _matcher(self, rules: str, end_tokens: frozenset[int]) -> LLMatcher:
        if end_tokens not in self._vocabularies:
            # A text in which every marker of this model's calls and reasoning occurs.
            markers = self._capabilities.format.write([("", {"": ""})])
            markers += repr(self._capabilities.thinking)
            self._vocabularies[end_tokens] = vocabulary(self._tokenizer, end_tokens, markers)
        if (rules, end_tokens) not in self._compiled:
            tokens, limits = self._vocabularies[end_tokens], parser_limits(rules)
            matcher = yielding(lambda: LLMatcher(tokens, rules, log_level=0, limits=limits))
            self._compiled[rules, end_tokens] = matcher
        return self._compiled[rules, end_tokens].deep_copy()
