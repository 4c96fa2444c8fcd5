"""Translates a GenerateRequest and its metadata to the neutral Request."""

import io
import math
import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from mlxserve.api.dialects.openai.bodies import CompletionBody
from mlxserve.api.dialects.openengine import openengine_pb2 as pb
from mlxserve.api.dialects.openengine.status import no_adapters
from mlxserve.api.dialects.options import MAX_TOP_LOGPROBS, Schema, required, unsupported
from mlxserve.api.server.decoding import decode
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.parts import Kind, Part, Source
from mlxserve.protocol.request import (
    Constraint,
    Prompt,
    PromptScoring,
    Request,
    TextPrompt,
    TokenPrompt,
)

_KINDS: dict[int, Kind] = {
    pb.MODALITY_IMAGE: "image",
    pb.MODALITY_VIDEO: "video",
    pb.MODALITY_AUDIO: "audio",
}
_NUMBERS = {
    "openengine-priority": range(-(2**31), 2**31),
    # There is one engine for each model.
    "openengine-target-dp-rank": range(1),
}


def parse_priority(metadata: Iterable[tuple[str, Any]]) -> int:
    """Validate all of a call's OpenEngine metadata, and return its priority."""
    seen: dict[str, str] = {}
    for key, value in metadata:
        if not key.startswith("openengine-"):
            continue
        if not value:
            raise ServeError(f"the metadata key `{key}` is empty")
        if key in seen:
            raise ServeError(f"the metadata key `{key}` is repeated")
        allowed = _NUMBERS.get(key)
        if allowed and not (re.fullmatch(r"-?[0-9]{1,10}", value) and int(value) in allowed):
            limits = f"from {allowed[0]} to {allowed[-1]}"
            raise ServeError(f"the metadata key `{key}` must be a whole number {limits}")
        seen[key] = value
    return int(seen.get("openengine-priority", 0))


def neutral(body: pb.GenerateRequest, priority: int, max_depth: int) -> Request:
    """Translate a GenerateRequest."""
    if body.lora_name:
        raise no_adapters()
    if body.kv.HasField("session"):
        raise unsupported("kv.session", ": this engine's role is aggregated")
    media: list[Part] = [_source(item, f"media[{index}]") for index, item in enumerate(body.media)]
    prompt: Prompt = TextPrompt(body.prompt, media=media)
    if body.HasField("token_ids"):
        prompt = TokenPrompt(list(body.token_ids.ids), media)
    stopping, response = body.stopping, body.response
    if not all(condition.WhichOneof("condition") for condition in stopping.conditions):
        raise ServeError("`stopping.conditions` has one with neither text nor a token")
    scoring = PromptScoring(_top_n(response, "prompt_candidates"), response.prompt_logprob_start)
    return replace(
        _options(body),
        prompts=[prompt],
        stop=[condition.stop_text for condition in stopping.conditions if condition.stop_text],
        stop_tokens=[
            condition.stop_token_id
            for condition in stopping.conditions
            if condition.HasField("stop_token_id")
        ],
        keeps_stop=stopping.include_stop_in_output,
        logprobs=_top_n(response, "output_candidates") if response.return_output_logprobs else None,
        lists_tokens=True,
        prompt_scoring=scoring if response.return_prompt_logprobs else None,
        constraint=_constraint(body.guided, max_depth),
        cache_salt=body.kv.cache_salt or None,
        reads_cache=not body.kv.bypass_prefix_cache,
        priority=priority,
    )


def _options(body: pb.GenerateRequest) -> Request:
    """Translate the options that a text completion has too, through the same validation."""
    fields = [*body.sampling.ListFields(), *body.stopping.ListFields()]
    given = {field.name: value for field, value in fields if isinstance(value, int | float)}
    for name, value in given.items():
        if not math.isfinite(value):
            raise ServeError(f"`{name}` is not a finite number")
    count = given.pop("num_sequences", 1)
    if not count:
        raise ServeError("`sampling.num_sequences` must be at least 1")
    request = decode(msgspec.json.encode(given | {"prompt": ""}), CompletionBody).request()
    return replace(request, n=count)


def _top_n(options: pb.ResponseOptions, name: str) -> int:
    selection: pb.CandidateTokenSelection = getattr(options, name)
    mode = selection.WhichOneof("selection")
    if mode not in (None, "top_n"):
        raise unsupported(f"response.{name}.{mode}", ": only `top_n` is")
    if selection.top_n > MAX_TOP_LOGPROBS:
        raise ServeError(f"`response.{name}.top_n` is over {MAX_TOP_LOGPROBS}")
    return selection.top_n


def _source(item: pb.MediaItem, where: str) -> Source:
    if item.modality not in _KINDS:
        raise ServeError(f"`{where}.modality` must be image, video or audio")
    field = item.WhichOneof("source")
    if field is None:
        raise required(f"{where}.source")
    value = getattr(item, field)
    if field == "data_uri" and value[:5].lower() != "data:":
        raise ServeError(f"`{where}.data_uri` must have the form data:TYPE;base64,DATA")
    location: io.BytesIO | memoryview
    if field == "raw_bytes":
        location = io.BytesIO(value)
    else:
        location = memoryview(msgspec.json.encode(value))
    return Source(where, location, _KINDS[item.modality], uuid=item.uuid or None)


def _constraint(guided: pb.GuidedDecoding, max_depth: int) -> Constraint | None:
    kind = guided.WhichOneof("guide")
    where = f"guided.{kind}"
    match kind:
        case None:
            return None
        case "json_schema":
            try:
                schema = decode(guided.json_schema.encode(), Schema, max_depth=max_depth)
            except ServeError as error:
                raise ServeError(f"`{where}` is not a JSON object ({error})") from None
            return Constraint(where, "json", schema)
        case "json_object":
            return Constraint(where, "json", {"type": "object"})
        case "regex":
            return Constraint(where, "regex", guided.regex)
        case "ebnf_grammar":
            return Constraint(where, "grammar", guided.ebnf_grammar)
        case "choice" if guided.choice.choices:
            return Constraint(where, "choice", list(guided.choice.choices))
        case "choice":
            raise required(f"{where}.choices")
    raise unsupported(where)
