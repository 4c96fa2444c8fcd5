"""Applies what a checkpoint's generation_config.json says beyond sampling and its end tokens."""

import logging
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from mlxserve.engine.sampling.bans import BAN
from mlxserve.hub.checkpoint.files import read_json, shown
from mlxserve.protocol.logits import Dry, LogitsOptions, TokenRun
from mlxserve.protocol.request import ChatPrompt, Request

log = logging.getLogger(__name__)

_Token = Annotated[int, Meta(ge=0)]
_Tokens = Annotated[tuple[_Token, ...], Meta(min_length=1)]

# Keys that change a reply in transformers and have no counterpart here, with their defaults.
# `max_length` and `max_new_tokens` are left out on purpose: they would cut replies short.
_NOT_APPLIED: dict[str, object] = {
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "top_h": None,
    "watermarking_config": None,
}


class GenerationConfig(Struct, frozen=True):
    """The keys that are applied here, under transformers' names."""

    suppress_tokens: tuple[_Token, ...] = ()
    begin_suppress_tokens: tuple[_Token, ...] = ()
    bad_words_ids: tuple[_Tokens, ...] = ()
    sequence_bias: tuple[tuple[_Tokens, float], ...] = ()
    no_repeat_ngram_size: Annotated[int, Meta(ge=0, le=200)] = 0
    min_new_tokens: Annotated[int, Meta(ge=0)] = 0
    typical_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    stop_strings: tuple[str, ...] | str = ()

    def apply(self, request: Request, temperature: float) -> Request:
        """The request with these rules. A value that the request gives takes precedence."""
        if self == GenerationConfig():
            return request
        min_tokens = self.min_new_tokens if request.min_tokens is None else request.min_tokens
        if request.max_tokens is not None:
            min_tokens = min(min_tokens, request.max_tokens)
        stop = list(request.stop)
        # A reply that must fit a grammar is never cut short.
        if not request.constraint:
            texts = self.stop_strings
            if isinstance(texts, str):
                texts = (texts,)
            stop += [text for text in texts if text]
        options = self._logits_options(request, temperature)
        return replace(request, min_tokens=min_tokens, stop=stop, logits_options=options)

    def _logits_options(self, request: Request, temperature: float) -> LogitsOptions:
        options = request.logits_options
        runs = [TokenRun(tokens, max(-BAN, min(bias, BAN))) for tokens, bias in self.sequence_bias]
        runs += [TokenRun(tokens, -BAN) for tokens in self.bad_words_ids]
        runs += [TokenRun((token,), -BAN) for token in self.suppress_tokens]
        asked_for = {*request.logit_bias, *options.allowed_tokens}
        options = replace(
            options,
            biased_runs=tuple(run for run in runs if run.tokens[-1] not in asked_for),
            banned_first=tuple(set(self.begin_suppress_tokens) - asked_for),
        )
        if temperature and options.typical_p is None:
            options = replace(options, typical_p=self.typical_p)
        # JSON and tool calls have to repeat their keys and the prompt's names.
        if self.no_repeat_ngram_size and not options.dry and not _is_structured(request):
            length = self.no_repeat_ngram_size - 1
            options = replace(options, dry=Dry(BAN, base=1, allowed_length=length, breakers=()))
        return options


def read_generation_config(folder: Path) -> GenerationConfig:
    """Read a checkpoint's rules, and log each that is malformed or has no counterpart here."""
    file = folder / "generation_config.json"
    usable: dict[str, Any] = {}
    for key, value in read_json(file, required=False).items():
        if value is None:
            continue
        if key in _NOT_APPLIED and value != _NOT_APPLIED[key]:
            log.warning("%s: `%s` is not applied", shown(file), key)
        try:
            msgspec.convert({key: value}, GenerationConfig, strict=False)
        except msgspec.ValidationError as error:
            log.warning("%s: `%s` is not applied (%s)", shown(file), key, error)
        else:
            usable[key] = value
    return msgspec.convert(usable, GenerationConfig, strict=False)


def _is_structured(request: Request) -> bool:
    chats = [prompt for prompt in request.prompts if isinstance(prompt, ChatPrompt)]
    return bool(request.constraint) or any(chat.tools.allowed for chat in chats)
