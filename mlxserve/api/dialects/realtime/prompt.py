"""Translates a conversation to the neutral Request."""

import re

from mlxserve.api.dialects import options
from mlxserve.api.dialects.openai.synthesis import MAX_INPUT_CHARACTERS
from mlxserve.api.dialects.realtime.history import Item, to_messages
from mlxserve.api.dialects.realtime.session import SessionConfig
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.errors import field_error
from mlxserve.protocol.request import ChatPrompt, Message, Reasoning, Request
from mlxserve.router.router import Router
from mlxserve.router.tasks.defaults import decides_reasoning
from mlxserve.router.tasks.truncation import truncated

_SPOKEN_INSTRUCTIONS = (
    "You are talking with the user by voice. Answer briefly, in plain sentences, with no lists."
)
# The oldest turns are dropped once the context has less room than this for an answer.
_REPLY_TOKENS = 256
_READ_ALOUD = re.compile(r"\s*read\b[^.]{0,100}\bverbatim\b", re.IGNORECASE)


async def build_request(
    router: Router, chat: Entry, session: SessionConfig, items: list[Item]
) -> Request:
    """Return the request for an answer to these items, cut to fit the model's context."""
    settings = chat.settings(router.config)
    instructions = session.instructions
    if instructions is None and session.wants_audio and not settings.system_prompt:
        instructions = _SPOKEN_INSTRUCTIONS
    messages = to_messages(items)
    if instructions:
        messages.insert(0, Message("system", [instructions]))
    if all(message.role == "system" for message in messages):
        # The client wants the model to speak first, which chat models are not trained to do.
        messages.append(Message("user", ["Hello."]))
    reasoning = Reasoning(effort=session.reasoning.effort)
    if reasoning.effort is None and not decides_reasoning(settings):
        # The user would hear nothing for as long as the model thinks.
        reasoning = Reasoning(enabled=False)
    limit = session.max_output_tokens
    request = Request(
        prompts=[ChatPrompt(messages, tools=session.neutral_tools(), reasoning=reasoning)],
        sampling=options.given(temperature=session.temperature),
        max_tokens=None if limit == "inf" else limit,
    )
    if session.truncation == "disabled":
        return request
    context = await router.generation.context_length(chat)
    return await truncated(router.generation, chat, request, min(_REPLY_TOKENS, context // 4))


def text_to_read(instructions: str | None, items: list[Item]) -> str | None:
    """The text of a response that asks only to have its own input read out verbatim.

    The Agents SDK does text to speech in this way. A chat model would be slower than passing the
    text to the voice, and a small one would answer it.
    """
    if not _READ_ALOUD.match(instructions or "") or len(items) != 1:
        return None
    content = items[0].content
    if not content or any(part.type != "input_text" for part in content):
        return None
    text = "\n".join(part.text for part in content)
    if len(text) > MAX_INPUT_CHARACTERS:
        raise field_error("response.input", f"is over {MAX_INPUT_CHARACTERS} characters")
    return text
