"""Log-probabilities in the formats of OpenAI's two routes, and of vLLM's `prompt_logprobs`."""

from mlxserve.api.dialects.answer import Json
from mlxserve.protocol.events import Logprob


def logprob_json(logprob: Logprob) -> Json:
    """Format one token as chat completions do, without its alternatives."""
    return {"token": _token(logprob), "logprob": logprob.value, "bytes": list(logprob.piece)}


def logprobs_json(logprobs: list[Logprob]) -> list[Json]:
    """Format log-probabilities as chat completions do. Responses and Ollama use the same shape."""
    return [
        logprob_json(logprob) | {"top_logprobs": list(map(logprob_json, logprob.alternatives))}
        for logprob in logprobs
    ]


def completion_logprobs(logprobs: list[Logprob], alternatives: int, start: int) -> Json:
    """Format log-probabilities as text completions do. The first is at the offset `start`."""
    offsets = []
    for logprob in logprobs:
        offsets.append(max(start, 0))
        start += count_characters([logprob])
    return {
        "tokens": list(map(_token, logprobs)),
        "token_logprobs": [logprob.value for logprob in logprobs],
        "top_logprobs": [
            {_token(other): other.value for other in _candidates(logprob, alternatives)} or None
            for logprob in logprobs
        ],
        "text_offset": offsets,
    }


def prompt_logprobs_json(logprobs: list[Logprob], alternatives: int) -> list[Json | None]:
    """For each token of a prompt, it and its alternatives by id. The first token has none."""

    def entry(other: Logprob) -> Json:
        return {"logprob": other.value, "rank": other.rank, "decoded_token": _token(other)}

    return [
        {str(other.token): entry(other) for other in _candidates(logprob, alternatives)} or None
        for logprob in logprobs
    ]


def count_characters(logprobs: list[Logprob]) -> int:
    """Count the characters that begin in these tokens."""
    # Every byte of UTF-8 starts a character, except those of the form 10xxxxxx.
    return len([byte for logprob in logprobs for byte in logprob.piece if byte >> 6 != 0b10])


def _candidates(logprob: Logprob, alternatives: int) -> list[Logprob]:
    """A token's top alternatives and the token itself, or nothing if it was not scored."""
    if logprob.value is None:
        return []
    return [*logprob.alternatives[:alternatives], logprob]


def _token(logprob: Logprob) -> str:
    return logprob.piece.decode(errors="backslashreplace")
