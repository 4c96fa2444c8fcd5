"""Turns one request's sampled tokens into events: text, reasoning, tool calls and usage."""

import copy
import hashlib
import secrets
import time
from dataclasses import dataclass, replace

import msgspec

from mlxserve.chat.output.parser import OutputParser
from mlxserve.chat.output.text import LineLimits, StopChecker, Utf8Decoder
from mlxserve.chat.prompt.builder import PreparedPrompt, PromptBuilder
from mlxserve.chat.prompt.locate import message_of_token
from mlxserve.engine.sampling.grammar.matcher import GrammarCompiler
from mlxserve.engine.sampling.step import Sampled
from mlxserve.engine.sampling.words import bad_word_tokens, breaker_tokens
from mlxserve.engine.sequence import Score, Sequence
from mlxserve.models.lora.handle import Lora
from mlxserve.protocol.events import (
    Delta,
    Done,
    Event,
    Finished,
    FinishReason,
    Logprob,
    NearMiss,
    Output,
    PromptScored,
    Started,
)
from mlxserve.protocol.parts import Clip
from mlxserve.protocol.request import ChatPrompt, Request, Sampling
from mlxserve.system.input_queue import yield_point
from mlxserve.worker.tasks.generate.progress import ProgressTracker

# JSON has no infinity. OpenAI reports an impossible token as this.
_LOWEST_LOGPROB = -9999.0


@dataclass
class _ChoiceState:
    """The stages that one choice's bytes pass through: UTF-8, the parser, then stops."""

    index: int
    utf8: Utf8Decoder
    parser: OutputParser
    stops: StopChecker
    lines: LineLimits
    end_tokens: frozenset[int]
    min_tokens: int
    # The sequence may hold more: draft tokens can be accepted beyond a stop string.
    completion_tokens: int = 0

    def feed(self, piece: bytes, last: bool, truncated: bool) -> list[Output]:
        """Parse one token's bytes. Stop strings end the answer, but not reasoning or a call."""
        events: list[Output] = []
        for event in self.parser.feed(self.utf8.feed(piece, last), last, truncated):
            if isinstance(event, Delta):
                events += self._release(event.text, final=False)
            else:
                events += [*self._release("", final=True), event]
            if self.stops.found or self.lines.reached:
                return events
        if last:
            events += self._release("", final=True)
        return events

    def _release(self, text: str, final: bool) -> list[Output]:
        if self.completion_tokens >= self.min_tokens:
            text = self.stops.feed(text, final)
        text = self.lines.feed(text)
        return [Delta(self.index, text)] if text else []


class OutputProcessor:
    """Makes a request's sequences, one for each choice, and processes the tokens they sample."""

    def __init__(
        self,
        request: Request,
        prompts: list[PreparedPrompt],
        builder: PromptBuilder,
        grammars: GrammarCompiler,
        defaults: Sampling,
        adapter: Lora | None = None,
    ) -> None:
        self._request = request
        self._builder = builder
        self._tokenizer = tokenizer = builder.tokenizer
        self._choices: dict[Sequence, _ChoiceState] = {}
        self._reasoning_tokens = 0
        builder.check_tokens(list(request.logit_bias), "logit_bias")
        builder.check_tokens(request.stop_tokens, "stop_token_ids")
        options = request.logits_options
        builder.check_tokens(list(options.allowed_tokens), "allowed_token_ids")
        bad_words = bad_word_tokens(options.bad_words, tokenizer)
        dry_breakers = breaker_tokens(options.dry.breakers, tokenizer) if options.dry else []
        sampling = msgspec.structs.replace(defaults, **request.sampling)
        constraint = request.constraint
        for prompt in prompts:
            yield_point()
            room = builder.context_length - len(prompt.tokens)
            # It takes a decode step to compute a prompt's last token, even if none is to follow.
            limit = room if request.max_tokens is None else max(request.max_tokens, 1)
            matcher = grammars.make(
                prompt.markup, constraint, prompt.thinking_budget, prompt.end_tokens
            )
            markup = replace(prompt.markup, answer_is_bound=bool(constraint))
            has_grammar = False
            if matcher and matcher.rules:
                markup = replace(markup, tools=matcher.rules.tools)
                has_grammar = True
            drop_space = prompt.opens_text and tokenizer.adds_leading_space and not constraint
            # With `ignore_eos` an end token adds no text, and the reply goes on.
            endings = prompt.end_tokens
            if request.ignore_eos and not has_grammar:
                endings = frozenset()
            for number in range(request.n):
                sequence = Sequence(
                    tokens=list(prompt.tokens),
                    boundaries=prompt.boundaries,
                    media=[copy.copy(placement) for placement in prompt.media],
                    max_tokens=min(limit, room),
                    min_tokens=request.min_tokens or 0,
                    priority=request.priority,
                    reads_cache=request.reads_cache,
                    seeks_near_miss=not number,
                    prompt_scoring=None if number else request.prompt_scoring,
                    sampling=sampling,
                    logit_bias=request.logit_bias,
                    logits_options=options,
                    bad_words=bad_words,
                    dry_breakers=dry_breakers,
                    seed=_choice_seed(request.seed, number),
                    logprobs=request.logprobs,
                    grammar=matcher.copy() if matcher else None,
                    end_tokens=endings.union(request.stop_tokens),
                    salt=request.cache_salt,
                    adapter=adapter,
                )
                index = len(self._choices)
                self._choices[sequence] = _ChoiceState(
                    index=index,
                    utf8=Utf8Decoder(drop_space),
                    parser=OutputParser(markup, index, has_grammar),
                    stops=StopChecker(request.stop, request.keeps_stop),
                    lines=LineLimits(request.min_indent, request.line_seconds),
                    end_tokens=prompt.end_tokens,
                    min_tokens=request.min_tokens or 0,
                )
        self.sequences = list(self._choices)
        self._prompts = prompts
        self.progress = ProgressTracker(self.sequences, request.n)
        self._unfinished = len(self.sequences)
        # For each prompt whose scores are still to be sent, the tokens that wait for them.
        self._unscored: dict[int, list[Sampled]] = {
            index: [] for index in range(len(prompts)) if request.prompt_scoring
        }

    @property
    def prompt_tokens(self) -> int:
        return sum(sequence.prompt_length for sequence in self._first_choices)

    @property
    def _first_choices(self) -> list[Sequence]:
        """One sequence for each prompt."""
        return self.sequences[:: self._request.n]

    @property
    def complete(self) -> bool:
        return not self._unfinished

    def started(self) -> Started:
        return Started(
            self.prompt_tokens, {clip.where: clip.times for clip in self._request.parts(Clip)}
        )

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.finished = True

    def process(self, sampled: Sampled) -> list[Event]:
        """The events that one token gives. It finishes the sequence at a stop condition."""
        prompt = self._choices[sampled.sequence].index // self._request.n
        if prompt not in self._unscored:
            return self._process(sampled)
        # Only a prompt's first choice scores it, and another may start sooner, from the cache.
        self._unscored[prompt].append(sampled)
        if not sampled.sequence.prompt_scoring:
            return []
        events = [event for token in self._unscored.pop(prompt) for event in self._process(token)]
        return [self._prompt_scored(sampled.sequence, prompt), *events]

    def _process(self, sampled: Sampled) -> list[Event]:
        sequence = sampled.sequence
        choice = self._choices[sequence]
        if sequence.finished:
            return []
        if self._request.max_tokens == 0:
            return self._finish(sequence, Finished(choice.index, "length"))
        choice.completion_tokens += 1
        request, token = self._request, sampled.token
        ended = token in sequence.end_tokens
        truncated = not ended and choice.completion_tokens >= sequence.max_tokens
        withheld = token in request.stop_tokens and not request.keeps_stop
        piece = b"" if withheld or token in choice.end_tokens else self._tokenizer.piece(token)
        if choice.parser.thinking:
            self._reasoning_tokens += 1
        events: list[Event] = [*choice.feed(piece, ended or truncated, truncated)]
        if not withheld and (request.lists_tokens or (sampled.score and not ended)):
            logprobs = [self._logprob(token, sampled.score)]
            # The token's log-probability goes with its text, if it gave any.
            text = ""
            if events and isinstance(events[-1], Delta):
                text = events[-1].text
                events.pop()
            events.append(Delta(choice.index, text, logprobs))

        stopped = ended or choice.stops.found or choice.parser.satisfied
        if stopped or truncated or choice.lines.reached:
            reason: FinishReason = "length"
            if stopped:
                reason = "tool_calls" if choice.parser.calls else "stop"
            end_token = token if ended else None
            finished = Finished(choice.index, reason, choice.stops.found, end_token)
            events += self._finish(sequence, finished)
        return events

    def _finish(self, sequence: Sequence, finished: Finished) -> list[Event]:
        sequence.finished = True
        self._unfinished -= 1
        finished = msgspec.structs.replace(
            finished,
            prompt_tokens=sequence.prompt_length,
            cached_tokens=sequence.num_cached,
            disk_cached_tokens=sequence.num_from_disk,
            completion_tokens=self._choices[sequence].completion_tokens,
        )
        if self.complete:
            return [finished, self._done()]
        return [finished, *self.progress.review(time.perf_counter())]

    def _logprob(self, token: int, score: Score | None) -> Logprob:
        piece = self._tokenizer.piece(token)
        if score is None:
            return Logprob(token, piece)
        ranked = enumerate(score.alternatives, start=1)
        others = [self._logprob(other, Score(value, rank, [])) for rank, (other, value) in ranked]
        value = score.logprob if score.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
        return Logprob(token, piece, value, others, score.rank)

    def _prompt_scored(self, sequence: Sequence, prompt: int) -> PromptScored:
        unscored = [None] * (sequence.prompt_length - len(sequence.prompt_scores))
        scores = [*unscored, *sequence.prompt_scores]
        return PromptScored(list(map(self._logprob, sequence.tokens, scores)), prompt)

    def _done(self) -> Done:
        firsts = self._first_choices
        return Done(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=sum(sequence.num_cached for sequence in firsts),
            completion_tokens=sum(choice.completion_tokens for choice in self._choices.values()),
            ended_at=time.perf_counter(),
            reasoning_tokens=self._reasoning_tokens,
            drafted_tokens=sum(sequence.drafted for sequence in self.sequences),
            accepted_tokens=sum(sequence.accepted for sequence in self.sequences),
            disk_cached_tokens=sum(sequence.num_from_disk for sequence in firsts),
            near_miss=self._near_miss(),
        )

    def _near_miss(self) -> NearMiss | None:
        """The first prompt's near miss, of those that had one."""
        for number, sequence in enumerate(self._first_choices):
            position, prompt = sequence.parts_at, self._request.prompts[number]
            # While it waited, another request may have cached what it lacked.
            if not position or position < sequence.num_cached:
                continue
            if not isinstance(prompt, ChatPrompt):
                return NearMiss(position, prompt=number)
            index = message_of_token(prompt, self._prompts[number], self._builder, position)
            if index is None:
                return NearMiss(position, in_tools=True, prompt=number)
            return NearMiss(position, index, prompt.messages[index].role, prompt=number)
        return None


def _choice_seed(seed: int | None, number: int) -> int:
    """A choice's own seed. It is hashed, so that seed 1's second choice is not seed 2's first."""
    if seed is None:
        return secrets.randbits(64)
    return int.from_bytes(hashlib.sha256(f"{seed}/{number}".encode()).digest()[:8])
