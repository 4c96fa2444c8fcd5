"""Walks a reply's grammar token by token, with no model."""

import dataclasses
import functools

import msgspec
import numpy as np

from mlxserve.chat.formats import NAME, OPTIONAL_NEWLINE
from mlxserve.engine.sampling.grammar.matcher import GrammarCompiler
from mlxserve.protocol.request import ChatPrompt, Tools
from tests.support import families
from tests.support.families import TOOLS
from tests.support.replies import QUESTION, thinking

REQUIRED = Tools(TOOLS, "required")
STRICT = Tools([msgspec.structs.replace(tool, strict=True) for tool in TOOLS])
# A walk by single bytes would never finish a string.
MARKERS = ['"', "'", "}", "]", "<|im_end|>"]


@functools.cache
def compiler(family):
    builder = families.builder(family)
    return GrammarCompiler(builder.tokenizer, builder.capabilities)


class Walk:
    """One reply's path through its grammar."""

    def __init__(self, family, tools=REQUIRED, constraint=None, reasoning=None):
        reasoning = reasoning or thinking(family)
        builder = families.builder(family)
        prompt = builder.prepare(ChatPrompt(QUESTION, tools=tools, reasoning=reasoning), {})
        self.markup, self.tokenizer = prompt.markup, builder.tokenizer
        self.matcher = compiler(family).make(
            prompt.markup, constraint, prompt.thinking_budget, prompt.end_tokens
        )
        if self.matcher and self.matcher.rules:
            self.markup = dataclasses.replace(self.markup, tools=self.matcher.rules.tools)
        self.ends, self.tokens = prompt.end_tokens, []

    def allowed(self):
        if self.matcher.mask is None:
            return list(range(self.tokenizer.size))
        bits = np.unpackbits(np.frombuffer(self.matcher.mask, np.uint8), bitorder="little")
        return np.flatnonzero(bits).tolist()

    def feed(self, text):
        """Whether all of this text is allowed. A marker may be one token, or single bytes."""
        for token in self.tokenizer.encode(text):
            spelled = [token] if token in self.allowed() else self.tokenizer.piece(token)
            for piece in spelled:
                if piece not in self.allowed():
                    return False
                self.accept(piece)
        return True

    def accept(self, token):
        self.tokens.append(token)
        self.matcher.accept(token)

    def sample_reply(self, rng):
        """Pick allowed tokens at random until the reply ends."""
        markers, tags, pairs = list(MARKERS), self.markup.thinking, self.markup.format.pairs
        markers += [tags.closer] if tags else []
        if pairs:
            markers += [
                pairs.quote or pairs.after.strip(OPTIONAL_NEWLINE).replace(NAME, "code")
            ] * 3
        while not self.ends & set(self.tokens[-1:]):
            marker = self.tokenizer.encode(rng.choice(markers))
            if rng.random() < 0.3 and marker[0] in self.allowed():
                self.feed(self.tokenizer.decode(marker))
            else:
                self.accept(rng.choice(self.allowed()))
        return self.tokenizer.decode(self.tokens[:-1])
