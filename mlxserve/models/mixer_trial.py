"""Finds a model's mixers by watching a pass, and tries whether they can be run by segment."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxserve.models import seams
from mlxserve.models.arrays import agree
from mlxserve.models.packing import Block
from mlxserve.models.recurrence import (
    Mixer,
    Segment,
    SegmentedPass,
    State,
    find_mixer_modules,
    join_rows,
    rows_of,
    signature_of,
    with_inputs,
)

# The trial has three rows. Each has seen a few tokens, and is then fed more.
_ROWS, _SEEN, _FED = 3, 2, 6


@dataclass
class WatchedMixer:
    """A mixer, and what it was called with."""

    mixer: Mixer
    arguments: dict[str, Any]
    # The arrays that it left in its cache.
    state: State


@contextlib.contextmanager
def watch_mixers(language_model: Any) -> Iterator[list[WatchedMixer]]:
    """Collect the mixers that a pass calls.

    Input projections are the first submodule that a mixer calls, and any that gets the same array.
    The output projection is the last.
    """
    watched = []

    def watch(module: Any, call: Callable[..., Any], arguments: Any, options: Any) -> Any:
        calls = []

        def note(child: Any, child_call: Callable[..., Any], given: Any, more: Any) -> Any:
            calls.append((child, given[0]))
            return child_call(*given, **more)

        with seams.hooked(filter(callable, module.children().values()), note):
            output = call(*arguments, **options)
        input_projections = [child for child, given in calls if given is calls[0][1]]
        mixer = Mixer(module, signature_of(module), input_projections, calls[-1][0])
        named = mixer.signature.bind(*arguments, **options).arguments
        watched.append(WatchedMixer(mixer, named, list(named["cache"].cache)))
        return output

    with seams.hooked(find_mixer_modules(language_model), watch):
        yield watched


class MixerTrial:
    """Runs one mixer on random inputs by segment, against plain calls of it."""

    def __init__(self, watched: WatchedMixer) -> None:
        self._mixer = watched.mixer
        self._arguments = watched.arguments
        self._cache = watched.arguments["cache"]
        example = next(iter(watched.arguments.values()))
        shape = (_ROWS, _SEEN + _FED, example.shape[2])
        self._inputs = mx.random.normal(shape, key=mx.random.key(0)).astype(example.dtype)
        self._before = self._from_scratch(0)[1]

    def packs(self) -> bool:
        """Whether two rows' segment and a third row that is cut in two give the right results."""
        pair = Segment(Block(0, 0, 2, _FED), rows_of(self._before, slice(0, 2)))
        head = Segment(Block(2 * _FED, 0, 1, 2), rows_of(self._before, slice(2, 3)))
        tail = Segment(Block(2 * _FED + 2, 0, 1, _FED - 2), head.after)
        with SegmentedPass([self._mixer], [self._cache], [pair, head, tail]).running():
            core = self._call(self._inputs[:, _SEEN:].reshape(_ROWS * _FED, 1, -1))
        expected_core, expected_state = self._from_scratch(_FED)
        if not agree(expected_core[:, _SEEN:].flatten(), core.flatten()):
            return False
        return _same_state(expected_state, join_rows([pair.after, tail.after]))

    def replays(self, num_tokens: list[int]) -> bool:
        """Whether a replay leaves the three rows as if they had been fed only so many tokens."""
        segment = Segment(Block(0, 0, _ROWS, _FED), self._before, is_replayable=True)
        segmented = SegmentedPass([self._mixer], [self._cache], [segment])
        with segmented.running():
            self._call(self._inputs[:, _SEEN:])
        replayed = segmented.replay(segment, slice(None), num_tokens)
        expected = []
        for row, count in enumerate(num_tokens):
            expected.append(rows_of(self._from_scratch(count)[1], slice(row, row + 1)))
        return _same_state(join_rows(expected), replayed)

    def _from_scratch(self, num_fed: int) -> tuple[mx.array, State]:
        """The core's output and the state, from one plain call."""
        self._cache.cache = [None] * len(self._cache.cache)
        core = self._call(self._inputs[:, : _SEEN + num_fed])
        return core, list(self._cache.cache)

    def _call(self, inputs: mx.array) -> mx.array:
        """What reaches the output projection. Past that, a sharded mixer waits for other ranks."""
        cores = []
        projection = self._mixer.output_projection

        def note(_: Any, call: Callable[..., Any], given: Any, options: Any) -> Any:
            cores.append(given[0])
            return call(*given, **options)

        with seams.hooked([projection], note):
            output = self._mixer.module(**with_inputs(self._arguments, inputs))
        if output.shape[:2] != inputs.shape[:2]:
            raise ValueError("its recurrent layers go on after their output projection")
        last: mx.array = cores[-1]
        return last


def _same_state(expected: State, actual: State) -> bool:
    pairs = zip(expected, actual, strict=True)
    return all(want is None or (got is not None and agree(want, got)) for want, got in pairs)
