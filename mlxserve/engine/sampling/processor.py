"""One sequence's chain of logits processors, and the tokens that they read.

The tokens stay on the device, because a step is launched before the last one has been read. No
processor reads them on the host, so the last token may still be lazy.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import mlx.core as mx

from mlxserve.engine.sampling import bans, filters, penalties
from mlxserve.engine.sampling.history import History
from mlxserve.engine.sequence import Sequence
from mlxserve.protocol.logits import LogitsOptions, TokenRun

# Takes float32 logits as [draws, vocabulary], and returns them changed.
Stage = Callable[[mx.array, History], mx.array]

# Windows are left out: without a penalty they change nothing.
_SWITCHES = (
    "dry",
    "xtc_probability",
    "allowed_tokens",
    "bad_words",
    "biased_runs",
    "banned_first",
)
_OFF = LogitsOptions()


class LogitsProcessor:
    """Applies the penalties, then the bias and bans, then the filters that a sequence asks for."""

    def __init__(self, sequence: Sequence, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._stages = [
            *_penalties(sequence, vocabulary),
            *_bans(sequence, vocabulary),
            *_filters(sequence, vocabulary),
        ]
        self._prompt_length = _prompt_needed(sequence)
        known = sequence.tokens[sequence.prompt_length - self._prompt_length :]
        # A picture's placeholder can lie beyond the output layer.
        self.tokens = mx.minimum(mx.array(known, mx.uint32), vocabulary)

    @staticmethod
    def wanted_by(sequence: Sequence) -> bool:
        """Whether any of a sequence's settings changes its logits."""
        sampling, options = sequence.sampling, sequence.logits_options
        return bool(
            sequence.logit_bias
            or sequence.min_tokens
            or (sampling.repetition_penalty != 1 and options.repetition_window != 0)
            or (sampling.presence_penalty and options.presence_window != 0)
            or (sampling.frequency_penalty and options.frequency_window != 0)
            or options.typical_p not in (None, 1)
            or any(getattr(options, name) != getattr(_OFF, name) for name in _SWITCHES)
        )

    def apply(self, logits: mx.array, drafts: list[int], position: int) -> mx.array:
        """Process the logits of a token, and those after each of its draft tokens.

        A draft token counts as generated for those after it.
        """
        tokens = self.tokens
        if drafts:
            tokens = mx.concatenate([tokens, mx.array(drafts, mx.uint32)])
        history = History(tokens, self._prompt_length, len(logits), position, self._vocabulary)
        logits = logits.astype(mx.float32)
        for stage in self._stages:
            logits = stage(logits, history)
        return logits

    def append(self, tokens: mx.array) -> None:
        """Add tokens to the reply."""
        self.tokens = mx.concatenate([self.tokens, tokens.reshape(-1).astype(mx.uint32)])


def _prompt_needed(sequence: Sequence) -> int:
    """How many of the prompt's last tokens lie in a window."""
    options = sequence.logits_options
    window = options.repetition_window or 0
    if options.dry:
        window = max(window, options.dry.window or sequence.prompt_length)
    return min(window, sequence.prompt_length)


def _penalties(sequence: Sequence, vocabulary: int) -> Iterator[Stage]:
    sampling, options = sequence.sampling, sequence.logits_options
    factor, window = sampling.repetition_penalty, options.repetition_window
    if factor != 1 and window != 0:
        earlier = None
        if window is None:
            earlier = _flags(set(sequence.tokens[: sequence.prompt_length]), vocabulary)
        yield partial(penalties.repetition, factor=factor, window=window, earlier=earlier)
    penalty, window = sampling.presence_penalty, options.presence_window
    if penalty and window != 0:
        yield partial(penalties.presence, penalty=penalty, window=window)
    penalty, window = sampling.frequency_penalty, options.frequency_window
    if penalty and window != 0:
        yield partial(penalties.frequency, penalty=penalty, window=window)
    if options.dry:
        breakers = _flags([*sequence.dry_breakers, vocabulary], vocabulary + 1)
        yield partial(penalties.dry, options=options.dry, breakers=breakers)


def _bans(sequence: Sequence, vocabulary: int) -> Iterator[Stage]:
    options = sequence.logits_options
    allowed = options.allowed_tokens
    bias = {token: amount for token, amount in sequence.logit_bias.items() if token < vocabulary}
    if allowed or bias:
        amounts = mx.zeros(vocabulary)
        if allowed:
            amounts = -bans.BAN * ~_flags(allowed, vocabulary)
        if bias:
            amounts = amounts.at[mx.array(list(bias))].add(mx.array(list(bias.values())))
        yield partial(bans.bias, amounts=amounts)
    ends = [token for token in sequence.end_tokens if token < vocabulary]
    if sequence.min_tokens and ends:
        yield partial(bans.min_tokens, count=sequence.min_tokens, ends=mx.array(ends))
    first = [token for token in options.banned_first if token < vocabulary]
    if first:
        yield partial(bans.min_tokens, count=1, ends=mx.array(first))
    # A set, so that two spellings with the same tokens ban them once.
    runs = {TokenRun(tuple(word), -bans.BAN) for word in sequence.bad_words}
    runs.update(options.biased_runs)
    inside = [run for run in runs if run.tokens[-1] < vocabulary]
    if inside:
        width = max(2, *(len(run.tokens) for run in inside))
        padded = mx.array([[-1] * (width - len(run.tokens)) + list(run.tokens) for run in inside])
        yield partial(bans.runs, tokens=padded, amounts=mx.array([run.bias for run in inside]))


def _filters(sequence: Sequence, vocabulary: int) -> Iterator[Stage]:
    sampling, options = sequence.sampling, sequence.logits_options
    if options.typical_p is not None and options.typical_p < 1:
        yield partial(filters.typical, share=options.typical_p, top_k=sampling.top_k)
    if options.xtc_probability:
        yield partial(
            filters.exclude_top_choices,
            options=options,
            min_p=sampling.min_p,
            seed=sequence.seed,
            ends=_flags(sequence.end_tokens, vocabulary),
        )


def _flags(tokens: Iterable[int], size: int) -> mx.array:
    """A flag for each token id below `size`, which is set for these."""
    flags = mx.zeros(size, mx.bool_)
    inside = [token for token in tokens if token < size]
    if inside:
        flags[mx.array(inside)] = True
    return flags
