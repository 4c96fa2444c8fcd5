"""Translates neutral events to llama-server's completions, whole or in chunks."""

from collections import defaultdict

from msgspec.structs import replace

from mlxserve.api.dialects.answer import Json, Writer
from mlxserve.api.dialects.openai.logprobs import logprob_json
from mlxserve.api.dialects.timings import progress_field, timings
from mlxserve.api.server.http import error_body
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import (
    Delta,
    Done,
    Event,
    Finished,
    Heartbeat,
    Logprob,
    PromptProgress,
    StageChanged,
)


class LlamaWriter(Writer):
    """Writes the replies of /completion and /infill. Several choices make a list of replies."""

    def __init__(self, model: str, fields: list[str] | None) -> None:
        """`fields` limits a whole reply, and a stream's last chunk, to these paths."""
        self._model = model
        self._fields = fields
        self._deltas: dict[int, list[Delta]] = defaultdict(list)
        self._finished: list[Finished] = []
        self._endings: dict[int, Json] = {}

    def take(self, event: Event) -> list[Json]:
        match event:
            case Delta():
                if not self.is_streamed:
                    self._deltas[event.choice].append(event)
                return [_content(event.choice, [event])]
            case Finished():
                self._finished.append(event)
            case Done():
                for finished in self._finished:
                    usage = self._usage(finished, event)
                    self._endings[finished.choice] = _ending(finished) | usage
                return [self._reply(index, []) for index in sorted(self._endings)]
            case Heartbeat():
                return [_content(0, [])]
            case StageChanged():
                return [_content(0, []) | progress_field(event)]
            case PromptProgress():
                counts = {"tokens_predicted": 0, "tokens_evaluated": event.total}
                return [_content(event.choice, []) | counts | progress_field(event)]
        return []

    def failure(self, error: ServeError) -> Json:
        return error_body(error)

    def whole(self) -> Json | list[Json]:
        replies = [self._reply(index, self._deltas[index]) for index in sorted(self._endings)]
        return replies if len(replies) > 1 else replies[0]

    def _usage(self, finished: Finished, totals: Done) -> Json:
        """A choice's own counts of tokens. The choices ran together, so they share their times."""
        done = replace(
            totals,
            prompt_tokens=finished.prompt_tokens,
            cached_tokens=finished.cached_tokens,
            disk_cached_tokens=finished.disk_cached_tokens,
            completion_tokens=finished.completion_tokens,
        )
        return {
            "model": self._model,
            "tokens_predicted": done.completion_tokens,
            "tokens_evaluated": done.prompt_tokens,
            "tokens_cached": done.cached_tokens,
            "truncated": False,
            "timings": timings(done),
        }

    def _reply(self, index: int, deltas: list[Delta]) -> Json:
        reply = _content(index, deltas) | self._endings[index]
        if not self._fields:
            return reply
        paths = reply | {f"timings/{name}": value for name, value in reply["timings"].items()}
        return {path: paths[path] for path in self._fields if path in paths}


def _content(index: int, deltas: list[Delta]) -> Json:
    logprobs = [logprob for delta in deltas for logprob in delta.logprobs]
    scored = [_probabilities(logprob) for logprob in logprobs if logprob.value is not None]
    content = {
        "index": index,
        "content": "".join(delta.text for delta in deltas),
        "tokens": [logprob.token for logprob in logprobs],
        "stop": False,
    }
    if scored:
        content["completion_probabilities"] = scored
    return content


def _probabilities(logprob: Logprob) -> Json:
    sampled, *alternatives = (
        {"id": entry.token} | logprob_json(entry) for entry in (logprob, *logprob.alternatives)
    )
    return sampled | {"top_logprobs": alternatives}


def _ending(finished: Finished) -> Json:
    if finished.reason == "length":
        kind = "limit"
    elif finished.stop:
        kind = "word"
    else:
        kind = "eos"
    return {"stop": True, "stop_type": kind, "stopping_word": finished.stop or ""}
