"""Messages to prompt text, through the checkpoint's template."""

from typing import Any

from mlxserve.core.errors import Fault, ServeError, describe
from mlxserve.core.request import ChatPrompt, Message
from mlxserve.worker.prompt.tokenizer import Tokenizer

# These would be taken as arguments of the renderer, and not as variables of the template.
_RESERVED = frozenset(
    {
        "chat_template",
        "conversation",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "tokenize",
        "tokenizer_kwargs",
        "truncation",
    }
)


def render_chat(prompt: ChatPrompt, tokenizer: Tokenizer) -> str:
    if tokenizer.apply_template is None:
        raise ServeError(
            "this model has no chat template: use /v1/completions, or `mlxserve run --raw`",
            Fault.UNSUPPORTED,
            "messages",
        )
    if reserved := sorted(_RESERVED & prompt.template_options.keys()):
        raise ServeError(
            f"`chat_template_kwargs` cannot set `{reserved[0]}`", field="chat_template_kwargs"
        )
    template = tokenizer.template or ""
    knows_developer = "'developer'" in template or '"developer"' in template
    messages = [_for_template(message, knows_developer) for message in prompt.messages]
    options = {"add_generation_prompt": True} | prompt.template_options
    try:
        return tokenizer.apply_template(messages, tokenize=False, **options)
    except Exception as error:
        raise ServeError(
            f"the model's chat template rejected these messages ({describe(error)})",
            field="messages",
        ) from error


def _for_template(message: Message, knows_developer: bool) -> dict[str, Any]:
    role = "system" if message.role == "developer" and not knows_developer else message.role
    optional = {"name": message.name, "reasoning_content": message.reasoning}
    return {"role": role, "content": message.text} | {
        key: value for key, value in optional.items() if value is not None
    }
