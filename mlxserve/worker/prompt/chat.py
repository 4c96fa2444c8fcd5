"""Messages to prompt text, through the checkpoint's template."""

import itertools
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError

from mlxserve.core.checkpoint import broken
from mlxserve.core.errors import Fault, ServeError, describe
from mlxserve.core.parts import Clip, Part, Sound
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


_BEFORE, _AFTER = "ProbeBefore", "ProbeAfter"


class ChatTemplate:
    """Templates do not say what content they take, so each is tried on a small message."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def item_markers(self) -> dict[str, str]:
        """What it writes for each kind of item that it keeps in its place among the text."""
        markers = {}
        for kind in ("image", "video", "audio"):
            text = self._probe([_text_item(_BEFORE), {"type": kind}, _text_item(_AFTER)])
            between, found, _ = text.partition(_BEFORE)[2].partition(_AFTER)
            # A template for strings prints the list as Python would.
            if found and between.strip() and "'type'" not in between:
                markers[kind] = between.strip()
        return markers

    @cached_property
    def _needs_items(self) -> bool:
        """Given a string, such a template loops over its characters and writes none of them."""
        return _BEFORE not in self._probe(_BEFORE) and _BEFORE in self._probe([_text_item(_BEFORE)])

    def render(self, prompt: ChatPrompt, markers: Mapping[str, str]) -> str:
        if self._tokenizer.apply_template is None:
            raise ServeError(
                "this model has no chat template: use /v1/completions, or `mlxserve run --raw`",
                Fault.UNSUPPORTED,
                "messages",
            )
        if reserved := sorted(_RESERVED & prompt.template_options.keys()):
            raise ServeError(
                f"`chat_template_kwargs` cannot set `{reserved[0]}`", field="chat_template_kwargs"
            )
        messages = [self._message(message, markers) for message in prompt.messages]
        options = {"add_generation_prompt": True} | prompt.template_options
        try:
            return self._tokenizer.apply_template(messages, tokenize=False, **options)
        except TemplateSyntaxError as error:
            cause = f"the chat template is not valid Jinja ({describe(error)})"
            raise broken(self._tokenizer.template_file, cause) from error
        except Exception as error:
            raise ServeError(
                f"the model's chat template rejected these messages ({describe(error)})",
                field="messages",
            ) from error

    def _message(self, message: Message, markers: Mapping[str, str]) -> dict[str, Any]:
        template = self._tokenizer.template or ""
        knows_developer = "'developer'" in template or '"developer"' in template
        role = "system" if message.role == "developer" and not knows_developer else message.role
        optional = {"name": message.name, "reasoning_content": message.reasoning}
        return {"role": role, "content": self._content(message.parts, markers)} | {
            key: value for key, value in optional.items() if value is not None
        }

    def _content(self, parts: list[Part], markers: Mapping[str, str]) -> Any:
        kinds = set(map(kind_of, parts)) - {"text"}
        if not kinds or any(self.item_markers.get(kind) != markers[kind] for kind in kinds):
            text = flatten(parts, markers)
            return [_text_item(text)] if self._needs_items else text
        items = []
        for kind, group in itertools.groupby(parts, kind_of):
            run = list(group)
            items += (
                [_text_item(flatten(run, {}))] if kind == "text" else [{"type": kind}] * len(run)
            )
        return items

    def _probe(self, content: Any) -> str:
        apply = self._tokenizer.apply_template
        try:
            return apply([{"role": "user", "content": content}], tokenize=False) if apply else ""
        except Exception:
            return ""


def flatten(parts: list[Part], markers: Mapping[str, str]) -> str:
    return "".join(part if isinstance(part, str) else markers[kind_of(part)] for part in parts)


def kind_of(part: Part) -> str:
    kinds: dict[type, str] = {str: "text", Clip: "video", Sound: "audio"}
    return kinds.get(type(part), "image")


def _text_item(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
