"""One request's sequences, and the events that their tokens become."""

import copy
import hashlib
import secrets
import time
from dataclasses import dataclass

import msgspec

from mlxserve.core.events import Delta, Done, Event, Finished, FinishReason, Logprob, Started
from mlxserve.core.parts import Clip
from mlxserve.core.request import Request, Sampling
from mlxserve.worker.engine.batch import Sampled
from mlxserve.worker.engine.sequence import Sequence
from mlxserve.worker.output.text import TextStream
from mlxserve.worker.prompt.prompter import Prompter

# JSON has no infinity. OpenAI reports an impossible token as this.
_LOWEST_LOGPROB = -9999.0


@dataclass
class _Choice:
    index: int
    text: TextStream
    end_tokens: frozenset[int]


class Reply:
    def __init__(
        self, request: Request, pixels: dict[bytes, bytes], prompter: Prompter, defaults: Sampling
    ) -> None:
        self._request = request
        self._tokenizer = tokenizer = prompter.tokenizer
        self._choices: dict[Sequence, _Choice] = {}
        prompter.check_tokens(list(request.logit_bias), "logit_bias")
        sampling = msgspec.structs.replace(defaults, **request.sampling)
        for prompt in (prompter.prepare(each, pixels) for each in request.prompts):
            room = prompter.context_length - len(prompt.tokens)
            for number in range(request.n):
                sequence = Sequence(
                    tokens=list(prompt.tokens),
                    boundaries=prompt.boundaries,
                    media=[copy.copy(each) for each in prompt.media],
                    max_tokens=min(request.max_tokens or room, room),
                    sampling=sampling,
                    logit_bias=request.logit_bias,
                    seed=_choice_seed(request.seed, number),
                    logprobs=request.logprobs,
                )
                text = TextStream(request.stop, prompt.opens_text and tokenizer.adds_leading_space)
                self._choices[sequence] = _Choice(len(self._choices), text, prompt.end_tokens)
        self.sequences = list(self._choices)
        self._open = len(self.sequences)

    @property
    def prompt_tokens(self) -> int:
        return sum(each.prompt_length for each in self.sequences[:: self._request.n])

    @property
    def complete(self) -> bool:
        return not self._open

    def started(self) -> Started:
        return Started([clip.times for clip in self._request.parts(Clip)])

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.finished = True

    def take(self, sampled: Sampled) -> list[Event]:
        sequence = sampled.sequence
        choice = self._choices[sequence]
        is_end = sampled.token in choice.end_tokens
        ended = is_end and not self._request.ignore_eos
        last = ended or sequence.generated >= sequence.max_tokens
        text = choice.text.feed(b"" if is_end else self._tokenizer.piece(sampled.token), last)
        logprobs = [] if ended else self._logprobs(sampled)

        events: list[Event] = [Delta(choice.index, text, logprobs)] if text or logprobs else []
        if last or choice.text.stopped:
            sequence.finished = True
            self._open -= 1
            reason: FinishReason = "stop" if ended or choice.text.stopped else "length"
            events.append(Finished(choice.index, reason))
            if self.complete:
                events.append(self._done())
        return events

    def _logprobs(self, sampled: Sampled) -> list[Logprob]:
        def entry(token: int, value: float, alternatives: list[Logprob]) -> Logprob:
            value = value if value > _LOWEST_LOGPROB else _LOWEST_LOGPROB
            return Logprob(token, self._tokenizer.piece(token), value, alternatives)

        if sampled.logprob is None:
            return []
        alternatives = [entry(token, value, []) for token, value in sampled.alternatives]
        return [entry(sampled.token, sampled.logprob, alternatives)]

    def _done(self) -> Done:
        firsts = self.sequences[:: self._request.n]
        began = min(each.admitted_at for each in firsts)
        prefilled = max(each.prefilled_at for each in firsts)
        return Done(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=sum(each.cached for each in firsts),
            completion_tokens=sum(each.generated for each in self.sequences),
            prompt_seconds=prefilled - began,
            completion_seconds=time.perf_counter() - min(each.prefilled_at for each in firsts),
        )


def _choice_seed(seed: int | None, number: int) -> int:
    """Hashed, so that one seed's second choice is not the next seed's first."""
    if seed is None:
        return secrets.randbits(64)
    return int.from_bytes(hashlib.sha256(f"{seed}/{number}".encode()).digest()[:8])
