"""Refuses options that would change the answer and that we cannot honour.

A field that is not known at all is ignored.
"""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from mlxserve.api.dialects.options import unsupported

# Each option, with the values that turn it off, which many clients always send.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "best_of": (1,),
    # What llama-server, vLLM and mlx-lm add to OpenAI's fields.
    "chat_template": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "tfs_z": (1,),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "top_n_sigma": (-1, 0),
    "top_a": (0,),
    "adapters": (),
    "lora": ([],),
}
_HINTS = {"functions": ": use `tools`", "function_call": ": use `tool_choice`"}


def _field(name: str) -> tuple[str, Any, None]:
    """An option's field. It decodes as anything, and /openapi.json lists its harmless values."""
    meta = msgspec.Meta(
        description=f"`{name}` is not supported, so any other value is refused.",
        extra_json_schema={"enum": [None, *_NO_OP_VALUES[name]]},
    )
    return name, Annotated[Any, meta], None


if TYPE_CHECKING:

    class UnsupportedFields(msgspec.Struct):
        """A struct with a field for each option above."""

else:
    # A base of the bodies, so that one pass over a large body reads these too.
    UnsupportedFields = msgspec.defstruct(
        "UnsupportedFields", [_field(name) for name in _NO_OP_VALUES], kw_only=True
    )


def refuse_unsupported(body: UnsupportedFields) -> None:
    """Raise if such an option is set."""
    for name, no_ops in _NO_OP_VALUES.items():
        if getattr(body, name) not in (None, *no_ops):
            raise unsupported(name, _HINTS.get(name, ""))
