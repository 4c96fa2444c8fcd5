"""Runs recurrent layers over parts of a forward pass, while their weights are read only once.

A *mixer* is the module that owns a layer's recurrent state. It projects its input, runs a *core*
(a short convolution, and usually a recurrence), and projects the result out. The projections hold
nearly all of its weights and treat each token alike, so they run once for the whole pass. The core
runs for each *segment*: the mixer is called again, with hooks that hand it the projected input.

That serves three needs. Rows with different numbers of tokens share a pass. A prompt is cut where
a snapshot of its state is wanted. And since state cannot be rewound, a draft's segment is replayed
up to its last accepted token.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.nn.layers.convolution import Conv1d

from mlxserve.models import seams
from mlxserve.models.arrays import arrays_in
from mlxserve.models.lora import adapted
from mlxserve.models.packing import Block, join_blocks

# The arrays of some rows' recurrent state, in all layers. None before the first token.
State = list[mx.array | None]


@dataclass(frozen=True)
class Mixer:
    """A mixer's module, and which of its submodules are projections."""

    module: Any
    signature: inspect.Signature
    input_projections: list[Any]
    output_projection: Any

    def through(self, stand_in_for: Callable[[Any], Any]) -> "Mixer":
        """The same mixer, in a pass where other modules take the place of its projections."""
        inputs = list(map(stand_in_for, self.input_projections))
        return Mixer(self.module, self.signature, inputs, stand_in_for(self.output_projection))


@dataclass
class MixerCall:
    """What a mixer's core needs in order to run, for some rows and tokens."""

    mixer: Mixer
    # The module's own call, and its arguments by name.
    call: Callable[..., mx.array]
    arguments: dict[str, Any]
    # [rows, tokens, width] each: the input, and what each input projection makes of it.
    inputs: mx.array
    projected: list[mx.array]

    @property
    def cache(self) -> Any:
        return self.arguments["cache"]

    def part(self, cut: Callable[[mx.array], mx.array]) -> "MixerCall":
        """The same call, for a part of its rows and tokens."""
        projected = [cut(array) for array in self.projected]
        return MixerCall(self.mixer, self.call, self.arguments, cut(self.inputs), projected)

    def run(self, mask: mx.array | None = None) -> mx.array:
        """Call the mixer, which advances the state that its cache holds."""
        projections = self.mixer.input_projections
        results = dict(zip(map(id, projections), self.projected, strict=True))
        arguments = with_inputs(self.arguments, self.inputs)
        if mask is not None:
            arguments["mask"] = mask
        with seams.hooked(projections, lambda module, *_: results[id(module)]):
            return self.call(**arguments)


@dataclass(eq=False)
class Segment:
    """Tokens that the cores take in one go. One that continues another starts from its `after`."""

    block: Block
    before: State
    is_replayable: bool = False
    # These two are filled in as the layers run.
    after: State = field(default_factory=list)
    calls: list[MixerCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.after = [None] * len(self.before)


class SegmentedPass:
    """The recurrent layers' part in one forward pass."""

    def __init__(self, mixers: list[Mixer], caches: list[Any], segments: list[Segment]) -> None:
        """`caches` are the library's objects that the model hands to its mixers."""
        self._adapted = adapted.current()
        if self._adapted:
            mixers = [mixer.through(self._adapted.stand_in_for) for mixer in mixers]
        self._mixers = {id(mixer.module): mixer for mixer in mixers}
        self._caches = caches
        self._segments = segments
        # Where each cache's arrays are in a `State`.
        self._slots: dict[int, slice] = {}
        first = 0
        for cache in caches:
            self._slots[id(cache)] = slice(first, first + len(cache.cache))
            first += len(cache.cache)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the call of the model."""
        with seams.hooked([mixer.module for mixer in self._mixers.values()], self._run_mixer):
            yield
        # A pipelined model has since tied its `send` to what the last segment left in a cache.
        self._segments[-1].after[:] = self._read_state()

    def replay(self, segment: Segment, rows: slice, num_tokens: list[int]) -> State:
        """The state of some of a segment's rows, after only this many of each one's tokens.

        A shorter row is padded as the libraries pad their own batches, which not every family gets
        right. Only the state is ever evaluated, so the device runs nothing but the cores.
        """
        width = max(num_tokens)
        lengths = mask = None
        if min(num_tokens) < width:
            lengths = mx.array(num_tokens)
            mask = mx.arange(width) < lengths[:, None]
        before = rows_of(segment.before, rows)

        def cut(array: mx.array) -> mx.array:
            return array[rows, :width]

        adapters = self._adapted.running() if self._adapted else contextlib.nullcontext()
        with adapters, self._adapting(lambda array: cut(segment.block.take(array))):
            for call in segment.calls:
                self._load_state(call.cache, before)
                # A copy, since the cache counts it down in place.
                call.cache.lengths = copy.copy(lengths)
                call.part(cut).run(mask)
                call.cache.lengths = None
        return self._read_state()

    def _run_mixer(
        self, module: Any, call: Callable[..., Any], arguments: Any, options: Any
    ) -> mx.array:
        mixer = self._mixers[id(module)]
        named = mixer.signature.bind(*arguments, **options).arguments
        inputs = next(iter(named.values()))
        projected = [projection(inputs) for projection in mixer.input_projections]
        whole = MixerCall(mixer, call, named, inputs, projected)
        cores: list[mx.array] = []
        dependencies: list[mx.array] = []

        def project_out(_: Any, project: Callable[..., Any], given: Any, __: Any) -> Any:
            """The last segment's call projects all cores, and so returns the whole output."""
            cores.append(given[0])
            if len(cores) < len(self._segments):
                return project(given[0])
            return project(join_blocks(cores, inputs.shape[:2]))

        with seams.hooked([mixer.output_projection], project_out):
            for segment in self._segments:
                part = whole.part(segment.block.take)
                if segment.is_replayable:
                    if len(self._segments) > 1:
                        # A view would keep a whole prefill chunk's projections until the replay.
                        part = part.part(mx.contiguous)
                        dependencies += [part.inputs, *part.projected]
                    segment.calls.append(part)
                self._load_state(whole.cache, segment.before)
                with self._adapting(segment.block.take):
                    output = part.run()
                segment.after[self._slots[id(whole.cache)]] = whole.cache.cache
                dependencies += arrays_in(whole.cache.cache)
        # MLX would compute these last, and hold every layer's activations until then.
        tied: mx.array = mx.depends(output, dependencies)
        return tied

    def _adapting(
        self, cut: Callable[[mx.array], mx.array]
    ) -> contextlib.AbstractContextManager[None]:
        """Tell the adapters which tokens a core runs on, since it may hold linear layers too."""
        return self._adapted.on_part(cut) if self._adapted else contextlib.nullcontext()

    def _load_state(self, cache: Any, state: State) -> None:
        # New array objects, since a model may assign into those that it is given.
        cache.cache = [copy.copy(array) for array in state[self._slots[id(cache)]]]

    def _read_state(self) -> State:
        return [array for cache in self._caches for array in cache.cache]


def with_inputs(arguments: dict[str, Any], inputs: mx.array) -> dict[str, Any]:
    """A mixer's arguments with another input, which is the first of them, and with no padding."""
    changed = arguments | {next(iter(arguments)): inputs}
    if "mask" in changed:
        changed["mask"] = None
    return changed


def rows_of(state: State, rows: slice) -> State:
    return [None if array is None else array[rows] for array in state]


def join_rows(states: list[State]) -> State:
    """The states of several blocks of rows, as one."""
    joined: State = []
    for arrays in zip(*states, strict=True):
        joined.append(None if arrays[0] is None else mx.concatenate(list(arrays)))
    return joined


def find_mixer_modules(language_model: Any) -> list[Any]:
    """The innermost modules that take a cache, and hold a short convolution."""

    def qualifies(module: Any) -> bool:
        return (
            callable(module)
            and "cache" in signature_of(module).parameters
            and any(isinstance(inner, Conv1d) for inner in module.modules())
        )

    found = [module for module in language_model.modules() if qualifies(module)]
    return [module for module in found if sum(map(qualifies, module.modules())) == 1]


def signature_of(module: Any) -> inspect.Signature:
    return inspect.signature(seams.own_class(module).__call__.__get__(module))
