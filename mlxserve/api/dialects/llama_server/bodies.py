"""llama-server's request bodies, and their translation to the neutral Request."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from mlxserve.api.dialects.openai.bodies import OpenAIBody
from mlxserve.api.dialects.options import (
    Count,
    Limit,
    Texts,
    TopLogprobs,
    positive,
    texts_or_tokens,
    unsupported,
)
from mlxserve.protocol.request import Prompt, Request, TextPrompt, TokenPrompt

# The values that turn off each sampler that `samplers` may leave out.
_OFF: dict[str, dict[str, Any]] = {
    "dry": {"dry_multiplier": 0},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1},
}
_OTHER_NAMES = {"typical_p": "typ_p", "typical": "typ_p", "temp": "temperature", "nucleus": "top_p"}


class LlamaBody(OpenAIBody, kw_only=True):
    """The fields that /completion and /infill share. Most are those of OpenAI's routes."""

    n_cmpl: Count | None = None
    n_probs: TopLogprobs | None = None
    n_indent: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    t_max_predict_ms: Limit | None = None
    samplers: list[str] | str | None = None
    return_tokens: bool | None = None
    response_fields: list[str] | None = None
    post_sampling_probs: bool | None = None
    image_data: list[Any] | None = None

    def request(self) -> Request:
        if self.post_sampling_probs and self.n_probs:
            raise unsupported("post_sampling_probs")
        if self.image_data:
            raise unsupported("image_data", ": use /v1/chat/completions")
        if self.echo or self.prompt_logprobs is not None:
            field = "echo" if self.echo else "prompt_logprobs"
            raise unsupported(field, " here: use /v1/completions")
        body = replace(self, n=self.n_cmpl or self.n, **self._sampler_overrides())
        milliseconds = positive(self.t_max_predict_ms)
        return replace(
            body.request_for(self._prompts(), self.n_probs or None),
            lists_tokens=bool(self.return_tokens or self.stream),
            min_indent=self.n_indent or 0,
            line_seconds=milliseconds / 1000 if milliseconds else None,
        )

    def _sampler_overrides(self) -> dict[str, Any]:
        """Turn off what `samplers` leaves out. The order of those that it lists is not followed."""
        if not isinstance(self.samplers, list):
            return {}
        names = (name.replace("-", "_") for name in self.samplers)
        listed = {_OTHER_NAMES.get(name, name) for name in names}
        overrides = {}
        for name, values in _OFF.items():
            if name not in listed:
                overrides.update(values)
        # llama-server's `infill` sampler keeps only tokens of 20% and more, so it is nearly greedy.
        if "infill" in listed:
            overrides["temperature"] = 0
        return overrides

    def _prompts(self) -> list[Prompt]:
        raise NotImplementedError


class LlamaCompletionBody(LlamaBody, kw_only=True):
    """The body of /completion."""

    prompt: Texts

    def _prompts(self) -> list[Prompt]:
        return [
            TextPrompt(item) if isinstance(item, str) else TokenPrompt(item)
            for item in texts_or_tokens(self.prompt, "prompt")
        ]


class ExtraFile(Struct):
    """An item of `input_extra`: code from elsewhere in the project."""

    text: str
    filename: str | None = None


class InfillBody(LlamaBody, kw_only=True):
    """The body of /infill."""

    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] | None = None
    # The cursor's line, up to the cursor.
    prompt: str | None = None

    def _prompts(self) -> list[Prompt]:
        files = [(extra.filename or "", extra.text) for extra in self.input_extra or []]
        return [TextPrompt(self.input_prefix + (self.prompt or ""), self.input_suffix, files=files)]
