"""Fills in what a request leaves unsaid from the settings of its model or preset.

The front does this for each request, so that an edit of these settings reloads no model.
"""

import itertools
from typing import Any, cast

from msgspec.structs import replace

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.templates import REASONING_VARIABLES
from mlxserve.protocol.logits import EVERY_TOKEN, LogitsOptions
from mlxserve.protocol.request import ChatPrompt, Message, Reasoning, Request, Role, Sampling
from mlxserve.settings.declared import Settings

# As llama-server's and Ollama's clients ask for one.
_RANDOM_SEED = -1


def with_defaults(request: Request, settings: Settings) -> Request:
    """Return the request with the model's default sampling, limits, system prompt and reasoning."""
    limit = request.max_tokens
    if limit is None and settings.max_tokens:
        limit = max(settings.max_tokens, request.min_tokens or 0)
    prompts = [
        _chat_with_defaults(prompt, settings) if isinstance(prompt, ChatPrompt) else prompt
        for prompt in request.prompts
    ]
    seed = settings.seed if request.seed is None else request.seed
    return replace(
        request,
        prompts=prompts,
        max_tokens=limit,
        sampling=sampling_defaults(settings) | request.sampling,
        logits_options=_logits_with_defaults(request.logits_options, settings),
        seed=None if seed == _RANDOM_SEED else seed,
        stop=request.stop or settings.stop or [],
    )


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


def _logits_with_defaults(options: LogitsOptions, settings: Settings) -> LogitsOptions:
    def window(asked: int | None) -> int | None:
        chosen = settings.repeat_last_n if asked is None else asked
        # With no window, the engine need not go through the prompt's tokens at each step.
        return None if chosen in (-1, EVERY_TOKEN) else chosen

    return replace(
        options,
        repetition_window=window(options.repetition_window),
        presence_window=window(options.presence_window),
        frequency_window=window(options.frequency_window),
        typical_p=settings.typical_p if options.typical_p is None else options.typical_p,
    )


def _messages_with_defaults(messages: list[Message], settings: Settings) -> list[Message]:
    """The system prompt, then the examples, and then the chat's own turns."""
    # Only a leading one counts: a later one would change the prompt's start, and miss the cache.
    system = list(itertools.takewhile(lambda turn: turn.role in ("system", "developer"), messages))
    turns = messages[len(system) :]
    if settings.system_prompt and not system:
        system = [Message("system", [settings.system_prompt])]
    examples = [
        Message(cast(Role, example["role"]), [example["content"]])
        for example in settings.example_messages or ()
    ]
    return [*system, *examples, *turns]


def _chat_with_defaults(prompt: ChatPrompt, settings: Settings) -> ChatPrompt:
    messages = _messages_with_defaults(prompt.messages, settings)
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
