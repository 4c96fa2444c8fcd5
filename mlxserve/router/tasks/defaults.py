"""Fills in what a request leaves unsaid from the settings of its model or preset.

The front does this for each request, so that an edit of these settings reloads no model.
"""

from typing import Any

from msgspec.structs import replace

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.templates import REASONING_VARIABLES
from mlxserve.protocol.request import ChatPrompt, Message, Reasoning, Request, Sampling
from mlxserve.settings.declared import Settings


def with_defaults(request: Request, settings: Settings) -> Request:
    """Return the request with the model's default sampling, limits, system prompt and reasoning."""
    limit = request.max_tokens
    if limit is None and settings.max_tokens:
        limit = max(settings.max_tokens, request.min_tokens or 0)
    prompts = [
        _chat_with_defaults(prompt, settings) if isinstance(prompt, ChatPrompt) else prompt
        for prompt in request.prompts
    ]
    sampling = sampling_defaults(settings) | request.sampling
    stop = request.stop or settings.stop or []
    return replace(request, prompts=prompts, max_tokens=limit, sampling=sampling, stop=stop)


def with_adapter(request: Request, entry: Entry) -> Request:
    """Return the request with the adapter that the name it was sent to stands for, if any."""
    adapter = entry.row_adapter
    if adapter is None:
        return request
    return replace(request, adapter=adapter.ref)


def sampling_defaults(settings: Settings) -> dict[str, int | float]:
    """The sampling parameters that the settings give. The worker adds the checkpoint's."""
    values = {name: getattr(settings, name) for name in Sampling.__struct_fields__}
    return {name: value for name, value in values.items() if value is not None}


def decides_reasoning(settings: Settings) -> bool:
    """Whether the settings say anything of reasoning."""
    variables = REASONING_VARIABLES.intersection(settings.chat_template_kwargs or ())
    return settings.thinking is not None or bool(settings.reasoning_effort or variables)


def _chat_with_defaults(prompt: ChatPrompt, settings: Settings) -> ChatPrompt:
    messages = prompt.messages
    # Only a leading one counts: a later one would change the prompt's start, and miss the cache.
    if settings.system_prompt and messages[0].role not in ("system", "developer"):
        messages = [Message("system", [settings.system_prompt]), *messages]
    variables: dict[str, Any] = settings.chat_template_kwargs or {}
    asked = prompt.reasoning
    if asked == Reasoning() and REASONING_VARIABLES.isdisjoint(prompt.template_options):
        asked = Reasoning(settings.thinking, settings.reasoning_effort)
    else:
        # The request has chosen. A default variable would override that, so those are dropped.
        variables = {key: variables[key] for key in variables.keys() - REASONING_VARIABLES}
        if asked.enabled and not asked.effort and settings.reasoning_effort != "none":
            asked = replace(asked, effort=settings.reasoning_effort)
    options = variables | prompt.template_options
    return replace(prompt, messages=messages, reasoning=asked, template_options=options)
