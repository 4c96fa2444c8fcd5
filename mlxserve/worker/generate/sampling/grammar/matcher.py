"""One sequence's grammar and thinking budget, as a mask on its next token."""

import contextlib
import copy
from typing import Self

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mlxserve.core.errors import Fault, ServeError
from mlxserve.core.request import Constraint
from mlxserve.worker.generate.chat.output.parser import Markup
from mlxserve.worker.generate.chat.prompt.capabilities import TemplateCapabilities
from mlxserve.worker.generate.sampling.grammar.rules import grammar
from mlxserve.worker.generate.sampling.grammar.vocabulary import vocabulary
from mlxserve.worker.models.tokenizer import Tokenizer

_REMEMBERED_GRAMMARS = 16


class _Budget:
    """Counts the tokens of the reasoning, and spells its closer once they are spent."""

    def __init__(self, markup: Markup, tokens: int, tokenizer: Tokenizer) -> None:
        assert markup.thinking
        self._opener = markup.thinking.opener.encode()
        self._closer = markup.thinking.closer.encode()
        ending = markup.thinking.closer + markup.thinking.joint
        ending += "" if markup.format else markup.thinking.answer
        self._ending = tokenizer.encode_within(ending)
        self._piece = tokenizer.piece
        self._left = tokens
        self._thinking = markup.thinking_open
        self._recent = b""
        self._forced = 0
        self.over = False

    @property
    def due(self) -> int | None:
        spent = self._thinking and self._left <= 0 and not self.over
        # A character that has been begun gets up to three more tokens.
        if spent and self._left > -3 and self._recent.decode(errors="replace")[-1:] == "\ufffd":
            return None
        return self._ending[self._forced] if spent else None

    def accept(self, token: int) -> None:
        if token == self.due:
            self._forced += 1
            self.over = self._forced == len(self._ending)
            return
        self._recent += self._piece(token)
        if self._thinking:
            self._left -= 1
            self.over = self._closer in self._recent
            self._recent = self._recent[-len(self._closer) :]
        else:
            start = self._recent.lstrip()
            self._thinking = start.startswith(self._opener)
            self.over = not self._thinking and not self._opener.startswith(start)


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher | None, budget: _Budget | None, where: str) -> None:
        self._matcher = matcher
        self._budget = budget
        self._where = where
        self.has_grammar = matcher is not None
        self.mask = self._next_mask()

    @property
    def binding(self) -> bool:
        return bool(self._matcher or self._budget)

    def accept(self, token: int) -> None:
        if self._matcher:
            self._matcher.consume_token(token)
        if self._budget:
            self._budget.accept(token)
            self._budget = None if self._budget.over else self._budget
        self.mask = self._next_mask()

    def masks_along(self, drafts: list[int]) -> list[bytes | None]:
        masks, ahead = [self.mask], self.copy()
        with contextlib.suppress(ServeError):
            for token in drafts:
                mask = masks[-1]
                if mask and not int.from_bytes(mask[token // 8 : token // 8 + 1]) >> token % 8 & 1:
                    break
                ahead.accept(token)
                masks.append(ahead.mask)
        return masks

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher and self._matcher.deep_copy()
        twin._budget = copy.copy(self._budget)
        return twin

    def _next_mask(self) -> bytes | None:
        matcher, due = self._matcher, self._budget.due if self._budget else None
        # A grammar first has the model finish a character that it has begun.
        if due is not None and (matcher is None or matcher.validate_tokens([due])):
            return bytes(due // 8) + bytes([1 << due % 8])
        if matcher is None:
            return None
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            cause = " ".join(matcher.get_error().split())[:300]
            message = f"`{self._where}` cannot be enforced: {cause}"
            raise ServeError(message, Fault.UNSUPPORTED, self._where)
        return mask


class GrammarCompiler:
    """Compiles one model's grammars. An agent sends the same one with every turn."""

    def __init__(self, tokenizer: Tokenizer, capabilities: TemplateCapabilities) -> None:
        self._tokenizer = tokenizer
        self._capabilities = capabilities
        self._vocabularies: dict[frozenset[int], LLTokenizer] = {}
        self._compiled: LRUCache[tuple[str, frozenset[int]], LLMatcher]
        self._compiled = LRUCache(_REMEMBERED_GRAMMARS)

    def make(
        self,
        markup: Markup,
        constraint: Constraint | None,
        budget: int | None,
        end_tokens: frozenset[int],
    ) -> GrammarMatcher | None:
        counter = None
        if budget is not None and markup.thinking and not markup.thinking_over:
            counter = _Budget(markup, budget, self._tokenizer)
        rules = grammar(markup, constraint)
        matcher = self._matcher(rules, end_tokens) if rules else None
        where = constraint.where if constraint else "tools"
        return GrammarMatcher(matcher, counter, where) if matcher or counter else None

    def _matcher(self, rules: str, end_tokens: frozenset[int]) -> LLMatcher:
        if end_tokens not in self._vocabularies:
            markers = self._capabilities.format.write([("", {"": ""})]) + repr(
                self._capabilities.thinking
            )
            self._vocabularies[end_tokens] = vocabulary(self._tokenizer, end_tokens, markers)
        if (rules, end_tokens) not in self._compiled:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._vocabularies[end_tokens], rules, log_level=0, limits=limits)
            self._compiled[rules, end_tokens] = matcher
        return self._compiled[rules, end_tokens].deep_copy()
