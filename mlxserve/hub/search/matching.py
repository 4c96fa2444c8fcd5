"""Matches repositories' names against a search's words, or against an Ollama or GGUF name.

People and publishers spell one model in many ways: llama3.2:3b is Llama-3.2-3B-Instruct-4bit. So
names are compared as sets of terms, here {llama, 3.2, 3b}, and a precision.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from mlxserve.hub.names import without_host
from mlxserve.hub.published import CONVERTERS

# A count of parameters, such as 8b, 0.6b, 270m, 8x7b, Gemma's e4b, or a3b for the active ones.
_SIZE = re.compile(r"[ae]?(\d+x)?\d+(\.\d+)?[bm]")
_TERM = re.compile(rf"(?<![a-z])(?:{_SIZE.pattern})(?![a-z])|\bv\d+(\.\d+)*|\d+(\.\d+)*|[^\W\d_]+")
# MLX's 4bit and mxfp4, GGUF's Q4_K_M and IQ4_XS, and bf16.
_PRECISION = re.compile(
    r"(?<![a-z\d])(?:(\d+)-?bits?|(?:i?q|int|(?:mx|nv)?fp|b?f)(\d+)(?:_[a-z\d]{1,3})*)(?![a-z\d])"
)
_TUNED = frozenset({"instruct", "it", "chat"})
# These say how a model was packaged or tuned for chat, and not which model it is.
_PACKAGING = _TUNED | {"mlx", "gguf", "hf", "meta", "qat", "dwq", "awq", "optiq", "ud", "latest"}
# A release's date or number, such as 2507 or v0.3.
_RELEASE = re.compile(r"\d{4}|v\d+(\.\d+)*")
# Ollama's default, where a name does not say.
_USUAL_BITS = 4
# Words that so many names hold that the Hub would list most of its models for them.
_COMMON = _PACKAGING | {"mlx-community", "base", "model", "mini", "small", "large"}


def hub_queries(word: str) -> list[str]:
    """The texts to ask the Hub for, which finds the ids that contain one exactly.

    A version is joined to its family in Qwen3, and not in gemma-3, so both are tried.
    """
    versioned = re.match(r"([a-z]+)-?(\d+(\.\d+)*)(?![\d.]*[bm])", word)
    if versioned:
        return [versioned[1] + versioned[2], f"{versioned[1]}-{versioned[2]}"]
    return [word]


@dataclass(frozen=True)
class Words:
    """A search. Each word must be in a repository's id, in any order and any case."""

    words: list[str]

    @classmethod
    def parse(cls, text: str) -> "Words":
        return cls([word for word in text.casefold().split() if _squeezed(word)])

    @property
    def rarest(self) -> str:
        """The word that is likely to narrow the Hub's list most."""

        def rarity(word: str) -> tuple[bool, int]:
            is_common = word in _COMMON or _SIZE.fullmatch(word) or _PRECISION.fullmatch(word)
            return not is_common, len(word)

        return max(self.words, key=rarity)

    def match(self, repository: str) -> bool:
        for word in self.words:
            if _SIZE.fullmatch(word):
                # 4b is neither 14B nor 4bit.
                if word not in _terms(repository):
                    return False
            elif _squeezed(word) not in _squeezed(repository):
                return False
        return True


@dataclass(frozen=True)
class Wanted:
    """The model that an Ollama name or a GGUF repository stands for."""

    # Its name's first word, such as llama3.2.
    family: str
    terms: frozenset[str]
    bits: int | None
    # Ollama's tags call a model that was not tuned for chat `text` or `base`.
    is_base: bool

    @classmethod
    def parse(cls, name: str) -> "Wanted | None":
        """Read `family:tag`, `owner/repository:tag`, or a GGUF file's URL. None if it is none."""
        path, _, tag = without_host(name).casefold().partition("?")[0].partition(":")
        parts = path.partition("@")[0].strip("/").split("/")
        model = parts[1] if len(parts) > 1 else parts[0]
        if parts[0] == "bartowski":
            # This publisher puts the maker first, as in Qwen_Qwen3-8B-GGUF.
            model = re.sub(r"^[a-z-]+_", "", model)
        # i1 marks GGUF files that were quantized with an importance matrix.
        model = re.sub(r"^meta-|-i1(?=-gguf)", "", model)
        family = re.match(r"[a-z]+(-?\d+(\.\d+)*(?![\d.]*[bm]))?", model)
        if family is None or len(name) > 300 or len(name.split()) > 1:
            return None
        tag_terms = _terms(tag)
        terms = (_terms(model) | (tag_terms - {"text", "base"})) - _PACKAGING
        if not terms:
            return None
        is_base = bool(tag_terms & {"text", "base"})
        return cls(family[0], terms, _bits(tag) or _bits(parts[-1]), is_base)

    def differences(self, repository: str) -> int | None:
        """How many words of a name, such as Coder or abliterated, may make it another model.

        None if it lacks a term of this one.
        """
        terms = _terms(repository.rpartition("/")[2])
        added, missing = terms - self.terms - _PACKAGING, self.terms - terms
        if missing:
            # A family with one size may leave it out: phi4:14b is phi-4.
            lacks_only_size = not added and all(map(_SIZE.fullmatch, missing))
            return 1 if lacks_only_size and not any(map(_SIZE.fullmatch, terms)) else None
        if self.is_base:
            added = (added - {"base", "pt"}) | (terms & _TUNED)
        return sum(not (_SIZE.fullmatch(term) or _RELEASE.fullmatch(term)) for term in added)

    def is_exactly(self, repository: str) -> bool:
        """Whether a name is of this very model, and at this precision if one was given."""
        return self.differences(repository) == 0 and self.bits in (None, _bits(repository))

    def ranked(self, repositories: Iterable[str]) -> list[str]:
        """Its conversions, the best first. Related models count only if it has none of its own.

        Those that are equally good keep their order.
        """
        counts = {name: self.differences(name) for name in repositories}
        matches = {name: count for name, count in counts.items() if count is not None}
        if 0 in matches.values():
            matches = {name: count for name, count in matches.items() if count == 0}

        def rank(name: str) -> tuple[int, bool, bool, bool]:
            is_other_precision = _bits(name) != (self.bits or _USUAL_BITS)
            is_stranger = name.partition("/")[0].casefold() not in CONVERTERS
            is_untuned = not _terms(name) & _TUNED
            return matches[name], is_other_precision, is_stranger, is_untuned

        return sorted(matches, key=rank)


def _terms(name: str) -> frozenset[str]:
    """A name's words, versions and sizes, without its precision."""
    return frozenset(term[0] for term in _TERM.finditer(_PRECISION.sub(" ", name.casefold())))


def _bits(name: str) -> int | None:
    precision = _PRECISION.search(name.casefold())
    return int(precision[1] or precision[2]) if precision else None


def _squeezed(text: str) -> str:
    return re.sub(r"[-_]", "", text.casefold())
