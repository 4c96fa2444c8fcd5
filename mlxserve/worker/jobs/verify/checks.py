"""The checks. Each sends requests down one path of the engine, and shows that they took it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

from mlxserve.models.arrays import LONG_TOKENS
from mlxserve.protocol import wire
from mlxserve.protocol.parts import Picture
from mlxserve.protocol.request import ChatPrompt, Message, Prompt, Request, TextPrompt
from mlxserve.worker.jobs.verify.drafts import ScriptedSpeculator
from mlxserve.worker.jobs.verify.harness import Completion, Harness
from mlxserve.worker.jobs.verify.prompts import TURN_TOKENS, Prompts, picture
from mlxserve.worker.jobs.verify.reference import Expected, Reference, picture_inputs
from mlxserve.worker.tasks.generate.task import GenerateTask

_QUESTION = "Describe this picture."


@dataclass(frozen=True)
class Trial:
    """What a check ran. If that did not take its path, it counts as skipped."""

    detail: str
    compared: list[tuple[Completion, Expected]] = field(default_factory=list)
    took_path: bool = False


class Checks:
    """The checks of one loaded model.

    A request reads the prefix cache only in a check of that, so a fault fails few other checks.
    """

    def __init__(
        self, task: GenerateTask, harness: Harness, reference: Reference, prompts: Prompts
    ) -> None:
        self._task = task
        self._harness = harness
        self._reference = reference
        self._prompts = prompts
        self._settings = task.inputs.settings
        self._traits = task.engine.runner.traits
        self._alone: dict[tuple[int, ...], Completion] = {}

    def in_order(self) -> dict[str, Callable[[], Trial]]:
        """The checks by name. Those of the caches find there what `alone` has left."""
        return {
            "alone": self.alone,
            "memory hit": self.memory_hit,
            "disk hit": self.disk_hit,
            "batch": self.batch,
            "drafts": self.drafts,
            "picture": self.picture,
        }

    def by_itself(self, prompt: list[int]) -> Completion:
        """A prompt's completion with no neighbour and no cached prefix. It is run once."""
        if tuple(prompt) not in self._alone:
            self._alone[tuple(prompt)] = self._harness.complete(prompt)
        return self._alone[tuple(prompt)]

    def alone(self) -> Trial:
        prompts = [*self._prompts.short, self._prompts.medium, self._prompts.long]
        detail = f"{len(prompts)} prompts of {len(prompts[0])} to {len(prompts[-1])} tokens"
        return self._trial(detail, list(map(self.by_itself, prompts)), took_path=True)

    def memory_hit(self) -> Trial:
        """The long prompt's next turn, a repeat of the medium one, and an edit of its end."""
        if self._settings.prefix_cache_size == 0:
            return Trial("--prefix-cache-size is 0")
        harness, medium, prompt = self._harness, self._prompts.medium, self._next_turn()
        before = harness.engine.prefixes.bytes
        turn = harness.add(prompt, reads_cache=True)
        harness.run(until=lambda: turn.reply)
        # The prefix cache stops counting buffers that a running sequence has taken over.
        given_bytes = before - harness.engine.prefixes.bytes
        cached = turn.sequence.num_cached
        moved = cached >= LONG_TOKENS and given_bytes >= cached * self._traits.token_bytes > 0
        harness.run()
        edited = medium[:-TURN_TOKENS] + self._prompts.turn
        others = [harness.complete(prompt, reads_cache=True) for prompt in (medium, edited)]
        return self._hits([turn, *others], ", and buffers changed hands" if moved else "")

    def disk_hit(self) -> Trial:
        """Earlier prompts again, after a restart of the engine."""
        if self._settings.prefix_cache_size == 0:
            return Trial("--prefix-cache-size is 0")
        if self._settings.disk_cache_size == 0:
            return Trial("--disk-cache-size is 0")
        if self._traits.unbatched_because:
            return Trial("a model that runs on its library's cache objects has no disk cache")
        completions = []
        for prompt in (self._prompts.medium, self._next_turn()):
            # Each time, or the start that they share would be a hit in memory.
            self._harness.restart()
            completions.append(self._harness.complete(prompt, reads_cache=True))
        return self._hits(completions)

    def batch(self) -> Trial:
        """Short prompts that join a long one's stream, and leave at different steps."""
        reason = self._traits.unbatched_because
        if reason:
            return Trial(f"it runs one sequence at a time: {reason}")
        if self._settings.max_batch == 1:
            return Trial("--max-batch is 1")
        mixed_before = self._harness.engine.num_mixed_passes
        completions = self._join()
        self._harness.run()
        groups = max(self._harness.passes, key=lambda sizes: (len(sizes), sum(sizes)))
        if sum(groups) == 1:
            return self._trial("no two rows shared a pass", completions, took_path=False)
        detail = f"{sum(groups)} rows in {len(groups)} group(s) shared a pass"
        if self._harness.engine.num_mixed_passes > mixed_before:
            detail += "; prompts were prefilled in a stream's passes"
        if len(groups) == 1:
            cause = self._traits.ungrouped_because or "the context or the memory is too small"
            detail += f"; several groups were not tried: {cause}"
        return self._trial(detail, completions, took_path=True)

    def drafts(self) -> Trial:
        """The same batch, with drafts of which each row accepts a different number."""
        if not self._settings.speculation:
            return Trial("--no-speculation is set")
        widths = self._traits.draft_widths
        if not widths:
            return Trial(self._traits.fast_paths(None)["speculative_decoding"] or "")
        harness = self._harness
        prompts = [self._prompts.long, *self._prompts.short]
        known = [self.by_itself(prompt).reply for prompt in prompts]
        completions = self._join(spare_tokens=max(widths))
        sequences = [completion.sequence for completion in completions]
        speculator = ScriptedSpeculator(
            dict(zip(sequences, known, strict=True)),
            widths,
            self._traits.vocabulary,
            harness.engine.runner.drafter,
        )
        harness.speculate(speculator)
        harness.run()
        accepted = sum(sequence.accepted for sequence in sequences)
        rejected = sum(sequence.drafted for sequence in sequences) - accepted
        detail = f"{accepted} accepted and {rejected} rejected"
        steps = speculator.steps
        if steps:
            used = {max(map(step.width_of, sequences)) for step in steps}
            uneven = sum(1 for gains in harness.gains if len(set(gains)) > 1)
            detail += f" at {len(used)} widths up to {max(used)}"
            detail += f"; rows rolled back unequally in {uneven} of {len(steps)} steps"
        by_drafter = sum(1 for step in steps if speculator.drafter in step.proposers)
        if by_drafter:
            detail += f"; the drafter drafted {by_drafter}"
        return self._trial(detail, completions, took_path=bool(accepted and rejected))

    def picture(self) -> Trial:
        """A question about a picture, which joins a text prompt's stream."""
        reason = self._task.describe().unsupported_inputs.get("image")
        if reason:
            return Trial(reason)
        image, harness = picture(), self._harness
        digest = hashlib.sha256(image.tobytes()).digest()
        prompt, text = self._question(Picture("picture", *image.size, digest, low_detail=False))
        neighbour = harness.add(self._prompts.short[0])
        # Both are admitted at once. The text's stream begins while the picture is encoded.
        asked = harness.add(prompt, attachments={digest: image.tobytes()})
        harness.run()
        folder = self._task.inputs.checkpoint.folder
        inputs = picture_inputs(folder, self._settings.trust_remote_code, text, image)
        placed = sum(item.end - item.start for item in asked.sequence.media)
        tokens = inputs["input_ids"][0].tolist()
        if min(tokens) < 0:
            # It stands for the rows that the model inserts.
            at = tokens.index(min(tokens))
            tokens[at : at + 1] = asked.prompt[at : at + placed]
        if tokens != asked.prompt:
            counts = f"{len(asked.prompt)} against {len(tokens)}"
            raise ValueError(f"the prompt's tokens are not those of mlx-vlm's processor ({counts})")
        # In chunks, mlx-vlm would attend causally within some families' pictures.
        expected = self._reference.compute(inputs, asked.reply, chunk=None)
        compared = [(asked, expected), self.with_reference(neighbour)]
        return Trial(f"{placed} of {len(tokens)} tokens were the picture's", compared, placed > 0)

    def _question(self, part: Picture) -> tuple[Prompt, str]:
        """A prompt with this picture, and its text for the library's processor."""
        opened = self._task.describe()
        if not opened.chat_template:
            text = f"{opened.markers['image']}{_QUESTION}"
            added = self._task.query(wire.Tokenize("", add_special=True))
            assert isinstance(added, wire.TokensResult)
            return TextPrompt(text, media=[part]), b"".join(added.pieces).decode() + text
        prompt = ChatPrompt([Message("user", [part, _QUESTION])])
        rendered = self._task.query(wire.Render(Request(prompts=[prompt])))
        assert isinstance(rendered, wire.TextResult)
        return prompt, rendered.text

    def _join(self, spare_tokens: int = 0) -> list[Completion]:
        """Start the long prompt, and queue the short ones once it is decoding."""
        long = self._harness.add(self._prompts.long, spare_tokens=spare_tokens)
        self._harness.run(until=lambda: long.reply)
        short = [self._harness.add(prompt, False, spare_tokens) for prompt in self._prompts.short]
        return [long, *short]

    def _next_turn(self) -> list[int]:
        long = self._prompts.long
        return long + self.by_itself(long).reply + self._prompts.turn

    def _hits(self, completions: list[Completion], remark: str = "") -> Trial:
        """A trial that took its path if most of some prompt was cached."""
        sequences = [completion.sequence for completion in completions]
        counts = [(sequence.num_cached, sequence.prompt_length) for sequence in sequences]
        listed = ", ".join(f"{cached} of {length}" for cached, length in counts)
        # A start token, or a first word, is shared with any prompt.
        took_path = any(2 * cached > length for cached, length in counts)
        return self._trial(f"{listed} tokens were cached{remark}", completions, took_path)

    def _trial(self, detail: str, completions: list[Completion], took_path: bool) -> Trial:
        return Trial(detail, list(map(self.with_reference, completions)), took_path)

    def with_reference(self, completion: Completion) -> tuple[Completion, Expected]:
        return completion, self._reference.expected(completion.prompt, completion.reply)
