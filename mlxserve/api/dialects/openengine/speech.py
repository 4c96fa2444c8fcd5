"""A transcription, asked for and answered as if it were a generation."""

import contextlib
import re
from collections.abc import AsyncGenerator

from mlxserve.api.dialects.options import unsupported
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol import wire
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.events import Delta, Done, Event, Finished, Logprob, Started
from mlxserve.protocol.parts import Sound, Source
from mlxserve.protocol.request import Request, Sampling, TextPrompt
from mlxserve.protocol.transcription import TranscriptDelta, TranscriptionOptions
from mlxserve.router.router import Router

_TASK_PROMPT = re.compile(
    r"(?:<\|startofprev\|>(?P<prompt>.*?))?\s*(?:<\|startoftranscript\|>)?"
    r"(?:<\|(?P<language>[a-z]{2,3})\|>)?(?:<\|(?P<task>transcribe|translate)\|>)?"
    r"(?:<\|notimestamps\|>)?",
    re.DOTALL,
)
_LONGEST_PROMPT = 4096
_CUTOFFS = ("top_p", "top_k", "min_p")


async def transcribe(
    router: Router, entry: Entry, request: Request, opened: wire.Opened
) -> AsyncGenerator[Event, None]:
    """Run a Generate request on a speech model, and yield a generation's events."""
    _refuse_options(request)
    events = router.speech.transcribe(
        entry, _audio_source(entry, request), _transcription_options(request)
    )
    finished = Finished(0, "stop", token=opened.end_token)
    count = 0
    async with contextlib.aclosing(events):
        async for event in events:
            if isinstance(event, Sound):
                yield Started(0)
            elif isinstance(event, TranscriptDelta):
                tokens = [token for segment in event.segments for token in segment.tokens]
                text = event.text
                if ending := _find_stop(tokens, count, request):
                    tokens, finished = ending
                    cut = await router.workers.ask(entry, wire.Detokenize(tokens), wire.TextResult)
                    text = cut.text if count else cut.text.lstrip()
                count += len(tokens)
                yield Delta(0, text, [Logprob(token, b"") for token in tokens])
                if ending:
                    break
    yield finished
    yield Done(0, 0, count)


def _find_stop(
    tokens: list[int], count: int, request: Request
) -> tuple[list[int], Finished] | None:
    """If a stop token or the token limit falls in these tokens, return those kept and why."""
    for index, token in enumerate(tokens):
        if count + index == request.max_tokens:
            return tokens[:index], Finished(0, "length")
        if token in request.stop_tokens:
            end = index + 1 if request.keeps_stop else index
            return tokens[:end], Finished(0, "stop", token=token)
    return None


def _audio_source(entry: Entry, request: Request) -> Source:
    sources = request.parts(Source)
    for source in sources:
        if source.kind != "audio":
            raise ServeError(f"`{source.where}`: {entry.id} takes only audio", Fault.UNSUPPORTED)
    if len(sources) != 1:
        raise ServeError(f"`media` has {len(sources)} items, and {entry.id} takes one recording")
    return sources[0]


def _transcription_options(request: Request) -> TranscriptionOptions:
    """Read the language, task and prompt from a prompt in Whisper's control tokens."""
    (prompt,) = request.prompts
    assert isinstance(prompt, TextPrompt)
    found = _TASK_PROMPT.fullmatch(prompt.text.strip()[-_LONGEST_PROMPT:])
    if found is None:
        raise ServeError(
            "`prompt` must be empty, or like <|startoftranscript|><|en|><|transcribe|>, "
            "after <|startofprev|> and any words to expect"
        )
    return TranscriptionOptions(
        translate=found["task"] == "translate",
        language=found["language"],
        prompt=found["prompt"],
        temperature=request.sampling.get("temperature", 0.0),
    )


def _refuse_options(request: Request) -> None:
    """Raise for any option of generation that a speech model cannot honour."""
    # Routers send these with every request, and cutoffs do not affect greedy decoding.
    harmless = ["temperature"]
    if not request.sampling.get("temperature"):
        harmless += _CUTOFFS
    for name, value in request.sampling.items():
        if name not in harmless and value not in (getattr(Sampling(), name), -1):
            raise unsupported(f"sampling.{name}", " by a speech model")
    asked = {
        "sampling.num_sequences": request.n > 1,
        "stopping.min_tokens": request.min_tokens,
        "stopping.ignore_eos": request.ignore_eos,
        "stopping.conditions.stop_text": request.stop,
        "response.return_output_logprobs": request.logprobs is not None,
        "response.return_prompt_logprobs": request.prompt_scoring,
        "guided": request.constraint,
    }
    for field, is_asked in asked.items():
        if is_asked:
            raise unsupported(field, " by a speech model")
