"""The execute phase of a step: turns the scheduler's output into passes of the model runner."""

from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mlxserve.engine.kv_cache.manager import Batch
from mlxserve.engine.limits import Group, Limits
from mlxserve.engine.model_io import ChunkInput, ModelOutput, PassInput
from mlxserve.engine.runner import ModelRunner
from mlxserve.engine.sampling.logprobs import read_scores, score
from mlxserve.engine.sampling.step import BatchSampler, Drafts, PendingStep, Sampled, before_end
from mlxserve.engine.scheduler_output import SchedulerOutput
from mlxserve.engine.sequence import Sequence
from mlxserve.models.interface import Row

# Encoded pictures may take a quarter of the spare memory.
ENCODER_CACHE_DIVISOR = 4


class Chunk(NamedTuple):
    """The positions of a prompt that one pass computes."""

    sequence: Sequence
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        """Whether it takes the prompt's last token, so that a token is sampled after it."""
        return self.end == self.sequence.prefill_length

    @property
    def scored(self) -> range:
        """The positions whose log-probabilities the request wants, and this chunk's logits give."""
        first = self.sequence.next_to_score
        if first is None:
            return range(0)
        return range(max(first, self.start + 1), min(self.end + 1, self.sequence.prompt_length))


@dataclass(eq=False)
class Pass:
    """One forward pass: the decoding rows of a batch, and chunks of prompts. Either may be none."""

    batch: Batch | None = None
    rows: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def sequences(self) -> list[Sequence]:
        return self.rows + [chunk.sequence for chunk in self.chunks]


@dataclass
class BuiltPass:
    """A pass whose graph is built, and not launched."""

    plan: Pass
    inputs: PassInput
    output: ModelOutput
    last_tokens: mx.array
    drafts: Drafts


@dataclass
class LaunchedPass:
    """A pass that the device has been given. It holds only small results, and no cache."""

    plan: Pass
    inputs: PassInput
    draws: PendingStep | None
    # For each chunk: whether its cache is finite, and what `score` made of its logits, if anything.
    is_finite: list[mx.array]
    scores: list[list[mx.array]]

    @property
    def has_drafts(self) -> bool:
        return max(self.inputs.num_decode_tokens, default=1) > 1

    @property
    def num_tokens(self) -> int:
        num_chunk_tokens = sum(chunk.num_tokens for chunk in self.inputs.chunks)
        return sum(self.inputs.num_decode_tokens) + num_chunk_tokens


class Executor:
    """Runs sequences on a model runner. It decides nothing."""

    def __init__(self, runner: ModelRunner, limits: Limits) -> None:
        self._runner = runner
        self._caches = runner.caches
        self._drafter = runner.drafter
        self._limits = limits
        self._sampler = BatchSampler()
        self._sequences: dict[int, Sequence] = {}

    # Sequences that come and go.

    def start(self, admitted: list[Sequence], spare_bytes: int) -> None:
        """Give new sequences their cached prefixes, and fit all others into the spare memory."""
        prefixes = [sequence.keys[: sequence.num_computed] for sequence in admitted]
        spare_bytes -= self._runner.model.trim_encoder_cache(spare_bytes // ENCODER_CACHE_DIVISOR)
        self._caches.prefixes.resize(spare_bytes, spared=prefixes)
        for sequence, keys in zip(admitted, prefixes, strict=True):
            self._sequences[sequence.id] = sequence
            self._caches.allocate(sequence.id, keys)
        self._caches.prefixes.resize(spare_bytes)

    def trim_caches(self, spare_bytes: int) -> None:
        """Fit the cached prefixes and encoded pictures into the spare memory."""
        self.start([], spare_bytes)

    def release(self, sequence: Sequence) -> list[int]:
        """Hand a sequence's KV cache to the prefix cache. Returns the keys that it is for."""
        self._forget(sequence)
        if self._drafter:
            self._drafter.catch_up()
        keys = self._shareable_keys(sequence, self._caches.length(sequence.id))
        self._caches.release(sequence.id, keys)
        return keys

    def discard(self, sequence: Sequence, keep_prefixes: bool) -> None:
        """Drop a sequence after a failed step. What it had published stays, or no prefix does."""
        self._forget(sequence)
        if not keep_prefixes:
            self._caches.discard(sequence.id)
        elif sequence.id in self._caches.batches:
            self._caches.release(sequence.id, [])
        if self._drafter:
            self._drafter.keep_only(self._caches.batches.values())

    # A step.

    def encode_media(self, sequence: Sequence, num_tokens: int, seconds: float) -> bool:
        """Work on the pictures and sounds that a chunk needs. False if they were all ready."""
        row = Row(sequence.num_computed, num_tokens, sequence.media, sequence.adapter)
        return self._runner.model.encode_media(row, seconds)

    def plan_passes(self, scheduled: SchedulerOutput) -> list[Pass]:
        """The step as one pass, or as one for each kind of work if the model cannot mix them."""
        chunks = []
        for sequence in scheduled.prefills:
            chunks.append(Chunk(sequence, sequence.num_computed, scheduled.end_of(sequence)))
        if not self._limits.attends_by_block:
            decodes = [self._decode_pass([group]) for group in scheduled.decode_groups]
        elif scheduled.decode_groups:
            decodes = [self._decode_pass(scheduled.decode_groups)]
        else:
            decodes = []

        if not chunks:
            return decodes
        if decodes and self._limits.mixes_steps:
            decodes[0].chunks = chunks
            return decodes
        if self._limits.packs_chunks:
            return [Pass(chunks=chunks), *decodes]
        return [Pass(chunks=[chunk]) for chunk in chunks] + decodes

    def build(self, plan: Pass, scheduled: SchedulerOutput, device_is_idle: bool) -> BuiltPass:
        """Have drafts proposed, and build the pass's lazy graph."""
        last_tokens = self._sampler.last_tokens(plan.rows)
        drafts = self._propose(plan.rows, scheduled)
        tokens, num_decode_tokens = self._decode_tokens(plan.rows, last_tokens, drafts)
        if plan.chunks:
            prompt_tokens = []
            for sequence, start, end in plan.chunks:
                prompt_tokens += sequence.tokens[start:end]
            # Signed, since some families give a picture's placeholders a negative id.
            tokens = mx.concatenate([tokens.astype(mx.int32), mx.array(prompt_tokens, mx.int32)])
        inputs = PassInput(
            decode_ids=[sequence.id for sequence in plan.rows],
            num_decode_tokens=num_decode_tokens,
            chunks=list(map(_chunk_input, plan.chunks)),
            max_score_bytes=scheduled.max_score_bytes,
        )
        media = {sequence.id: sequence.media for sequence in plan.sequences}
        adapters = {seq.id: seq.adapter for seq in plan.sequences if seq.adapter}
        output = self._runner.execute(inputs, tokens, media, device_is_idle, adapters)
        return BuiltPass(plan, inputs, output, last_tokens, drafts)

    def launch_logits(self, built: BuiltPass) -> None:
        self._runner.launch_logits(built.inputs, built.output)

    def launch(self, built: BuiltPass) -> LaunchedPass:
        """Add the draws to a pass, and start it. The device works on it until it is read."""
        plan, inputs = built.plan, built.inputs
        logits = built.output.logits.flatten(0, 1)
        rows = list(plan.rows)
        num_logits = list(inputs.num_decode_tokens)
        first = sum(num_logits)
        sampled_logits = [logits[:first]]
        scores = []
        for chunk, chunk_input in zip(plan.chunks, inputs.chunks, strict=True):
            chunk_logits = logits[first : first + chunk_input.num_logits]
            first += chunk_input.num_logits
            scores.append(_score_prompt(chunk, chunk_logits))
            if chunk.is_last:
                rows.append(chunk.sequence)
                num_logits.append(1)
                built.drafts.append([])
                sampled_logits.append(chunk_logits[-1:])
                # From here on it is like a row that decodes its last token.
                chunk.sequence.advance(chunk_input.num_tokens - 1)
            else:
                chunk.sequence.advance(chunk_input.num_tokens)

        draws = None
        results = [scores]
        if rows:
            logits = mx.concatenate(sampled_logits)
            draws = self._sampler.draw(rows, built.last_tokens, built.drafts, logits, num_logits)
            results.append([draws.arrays, self._sampler.histories(rows)])
            for sequence in rows:
                sequence.advance(1)
        self._follow_chunks(plan, draws)
        is_finite = self._runner.launch(inputs, built.output, results)
        launched = LaunchedPass(plan, inputs, draws, is_finite, scores)
        if draws and plan.rows and not launched.has_drafts:
            self._follow_rows(plan, draws.tokens[: len(plan.rows)])
        return launched

    def read(self, launched: LaunchedPass) -> list[list[Sampled]]:
        """Wait for a pass. Returns the tokens of each sequence that sampled in it."""
        results = []
        if launched.draws:
            results = launched.draws.read()
        if launched.plan.chunks:
            self._publish_chunks(launched)
        if launched.has_drafts:
            self._accept_drafts(launched, results[: len(launched.plan.rows)])
        return results

    def _decode_pass(self, groups: list[Group]) -> Pass:
        """Bring these groups of rows together as one batch."""
        ids = [[sequence.id for sequence in group] for group in groups]
        if self._drafter and not self._caches.is_arranged(ids):
            self._drafter.catch_up()
        batch = self._caches.arrange(ids)
        return Pass(batch, [self._sequences[id] for id in batch.ids])

    def _propose(self, rows: list[Sequence], scheduled: SchedulerOutput) -> Drafts:
        drafts: Drafts = [[] for _ in rows]
        for proposer in scheduled.drafts.proposers:
            counts = scheduled.drafts.counts(proposer, rows)
            if not any(counts):
                continue
            for row, tokens in enumerate(proposer.propose(rows, counts)):
                if counts[row]:
                    drafts[row] = before_end(rows[row], tokens[: counts[row]])
        return drafts

    def _decode_tokens(
        self, rows: list[Sequence], last_tokens: mx.array, drafts: Drafts
    ) -> tuple[mx.array, list[int]]:
        """Each row's last token and then its drafts, and how many tokens that makes for each."""
        num_tokens = [1 + len(draft) for draft in drafts]
        width = max(num_tokens, default=1)
        if width == 1:
            return last_tokens, num_tokens
        tokens = []
        for sequence, draft in zip(rows, drafts, strict=True):
            tokens += [sequence.tokens[-1], *draft]
            if not self._limits.packs_chunks:
                # This family needs a rectangle. A row is padded with its last token, since
                # another token's embedding might not be finite.
                tokens += sequence.tokens[-1:] * (width - 1 - len(draft))
        if not self._limits.packs_chunks:
            num_tokens = [width] * len(rows)
        return mx.array(tokens, mx.uint32), num_tokens

    def _follow_chunks(self, plan: Pass, draws: PendingStep | None) -> None:
        """Have the drafter take each chunk, with the token that comes after it."""
        if not self._drafter:
            return
        for chunk in plan.chunks:
            if draws and chunk.is_last:
                following = draws.first_token(chunk.sequence)
            else:
                following = mx.array([chunk.sequence.tokens[chunk.end]])
            batch = self._caches.batches[chunk.sequence.id]
            self._drafter.follow_prefill(batch, following, chunk.is_last)

    def _follow_rows(self, plan: Pass, sampled: mx.array, kept: list[int] | None = None) -> None:
        """Have the drafter take the decoding rows' tokens that were kept, and those sampled."""
        if self._drafter and plan.batch:
            self._drafter.commit(plan.batch, sampled, kept)
            if plan.chunks:
                # Or its backlog would keep the hidden states of the chunks too.
                self._drafter.catch_up([plan.batch])

    def _publish_chunks(self, launched: LaunchedPass) -> None:
        """Give the prefix cache each chunk, but only once it is known to be finite."""
        results = zip(launched.plan.chunks, launched.is_finite, launched.scores, strict=True)
        for (sequence, _, end), is_finite, scores in results:
            sequence.prompt_scores += read_scores(scores)
            if not is_finite.item():
                sequence.is_shareable = False
            self._runner.publish(sequence.id, end, self._shareable_keys(sequence, end))
        self._runner.finish_prefill()

    def _accept_drafts(self, launched: LaunchedPass, results: list[list[Sampled]]) -> None:
        """Take the rejected draft tokens out of the caches, and count the accepted ones."""
        assert launched.draws
        rows = launched.plan.rows
        kept = list(map(len, results))
        self._runner.accept(rows[0].id, kept)
        last_tokens = [max(sampled[-1].token, 0) for sampled in results]
        self._follow_rows(launched.plan, mx.array(last_tokens), kept)
        for sequence, drafts, num_kept in zip(rows, launched.draws.drafts, kept, strict=False):
            num_accepted = num_kept - 1
            sequence.drafted += len(drafts)
            sequence.accepted += num_accepted
            sequence.advance(num_accepted)
            self._sampler.count_accepted(sequence, drafts[:num_accepted])

    def _forget(self, sequence: Sequence) -> None:
        self._sampler.forget(sequence)
        self._sequences.pop(sequence.id, None)

    def _shareable_keys(self, sequence: Sequence, length: int) -> list[int]:
        if self._limits.prefix_bytes and sequence.is_shareable:
            return sequence.keys[:length]
        return []


def _chunk_input(chunk: Chunk) -> ChunkInput:
    sequence, start, end = chunk
    num_logits = 0
    if chunk.scored:
        # A token's log-probability is in the logits of the token before it.
        num_logits = end - (chunk.scored.start - 1)
    elif chunk.is_last:
        num_logits = 1
    snapshots = sequence.snapshots_within(start, end)
    return ChunkInput(sequence.id, end - start, num_logits, snapshots, sequence.num_to_prefill)


def _score_prompt(chunk: Chunk, logits: mx.array) -> list[mx.array]:
    """The lazy scores of the prompt's tokens that this chunk's logits predict, if wanted."""
    scoring, positions = chunk.sequence.prompt_scoring, chunk.scored
    if scoring is None or not positions:
        return []
    tokens = mx.array(chunk.sequence.tokens[positions.start : positions.stop], mx.uint32)
    return score(logits[: len(positions)], tokens, scoring.alternatives)
