"""Translates neutral events to GenerateResponses."""

from typing import Any

from mlxserve.api.dialects.openengine import openengine_pb2 as pb
from mlxserve.api.dialects.openengine.status import engine_error
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.events import Delta, Done, Event, Finished, Logprob, PromptScored, Started
from mlxserve.protocol.request import Request


class ResponseBuffer:
    """Holds responses until they are collected, merging tokens that wait for the reader."""

    def __init__(self, body: pb.GenerateRequest, request: Request) -> None:
        self._id = body.request_id
        self._request = request
        detokenize = body.extra.fields.get("detokenize")
        self._with_text = not (
            detokenize and detokenize.HasField("bool_value") and not detokenize.bool_value
        )
        self._open: set[int] = set()
        self._usage = pb.Usage()
        self._held: list[pb.GenerateResponse] = []
        # For each output, the held response that takes its next tokens.
        self._growing: dict[int, pb.TokenOutput] = {}
        self._last: pb.GenerationFinished | None = None
        self.accepted = self.ended = False

    def collect(self) -> list[pb.GenerateResponse]:
        """Remove and return the responses that are ready."""
        held, self._held, self._growing = self._held, [], {}
        return held

    def take(self, event: Event) -> None:
        match event:
            case Started(prompt_tokens):
                self.accepted, self._usage.prompt_tokens = True, prompt_tokens
                self._open = set(range(self._request.n))
            case PromptScored(tokens):
                self._add(prompt=pb.PromptOutput(tokens=map(self._token, tokens)))
            case Delta(index, text, tokens):
                self._add_tokens(index, text if self._with_text else "", tokens)
            case Finished(index, "length"):
                self._finish(index, pb.FINISH_REASON_LENGTH)
            case Finished(index):
                self._finish(index, pb.FINISH_REASON_STOP, self._match(event))
            case Done():
                self._usage.completion_tokens = event.completion_tokens
                self._usage.cached_prompt_tokens = event.cached_tokens
                self._end(finished=self._last)

    def cancel(self) -> None:
        """Finish every open output as cancelled."""
        for index in sorted(self._open):
            self._finish(index, pb.FINISH_REASON_CANCELLED)
        self._end(finished=self._last)

    def fail(self, error: ServeError) -> None:
        """End with an error, after the responses that are already buffered."""
        self._end(error=engine_error(error))

    def _add_tokens(self, index: int, text: str, tokens: list[Logprob]) -> None:
        if not text and not tokens:
            return
        if index not in self._growing:
            self._growing[index] = self._add(token=pb.TokenOutput(output_index=index)).token
        output = self._growing[index]
        output.text += text
        output.tokens.extend(map(self._token, tokens))
        self._usage.completion_tokens += len(tokens)

    def _token(self, token: Logprob) -> pb.TokenInfo:
        candidates = [pb.LogProb(**self._fields(candidate)) for candidate in token.alternatives]
        return pb.TokenInfo(**self._fields(token), candidates=candidates)

    def _fields(self, token: Logprob) -> dict[str, Any]:
        text = token.piece.decode(errors="backslashreplace") if self._with_text else ""
        return {"token_id": token.token, "token": text, "logprob": token.value, "rank": token.rank}

    def _match(self, event: Finished) -> pb.StopMatch:
        if event.stop is not None:
            return pb.StopMatch(stop_text=event.stop)
        if event.token in self._request.stop_tokens:
            return pb.StopMatch(stop_token_id=event.token)
        return pb.StopMatch(eos_token_id=event.token)

    def _finish(
        self, index: int, reason: pb.FinishReason, match: pb.StopMatch | None = None
    ) -> None:
        """Finish an output. The last one waits for the usage, which no response may carry alone."""
        self._open.remove(index)
        self._last = pb.GenerationFinished(output_index=index, reason=reason, stop_match=match)
        if self._open:
            self._add(finished=self._last)

    def _end(self, **event: Any) -> None:
        if not self.ended:
            self.ended = True
            self._usage.total_tokens = self._usage.prompt_tokens + self._usage.completion_tokens
            self._add(**event, usage=self._usage)

    def _add(self, **fields: Any) -> pb.GenerateResponse:
        self._held.append(pb.GenerateResponse(request_id=self._id, **fields))
        return self._held[-1]
