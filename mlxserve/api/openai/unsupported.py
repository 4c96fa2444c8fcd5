"""Refuses options that would change the answer and that we cannot honour.

Any field that is not known at all is taken for a hint, and ignored.
"""

from typing import TYPE_CHECKING, Any

import msgspec

from mlxserve.api.options import unsupported

# Each option, with the values that ask for nothing, which clients send as a matter of course.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "verbosity": ("medium",),
    "best_of": (1,),
    "echo": (False,),
    # What llama-server, vLLM and mlx-lm add to OpenAI's fields.
    "chat_template": (),
    "repeat_last_n": (-1,),
    "repetition_context_size": (),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "typical_p": (1,),
    "tfs_z": (1,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "xtc_probability": (0,),
    "top_n_sigma": (-1, 0),
    "top_a": (0,),
    "adapters": (),
    "lora": ([],),
}
_PENALTY_WINDOWS = ("repeat_last_n", "repetition_context_size")
_HINTS = {"functions": ": use `tools`", "function_call": ": use `tool_choice`"}

if TYPE_CHECKING:

    class UnsupportedFields(msgspec.Struct):
        """A struct with a field for each option above."""

else:
    # A base of the bodies, so that one pass over a large body reads these too.
    UnsupportedFields = msgspec.defstruct(
        "UnsupportedFields", [(name, Any, None) for name in _NO_OP_VALUES], kw_only=True
    )


def refuse_unsupported(body: UnsupportedFields, penalises_repeats: bool) -> None:
    """Raise if such an option is set. A penalty's window matters only if there is a penalty."""
    for name, no_ops in _NO_OP_VALUES.items():
        matters = penalises_repeats or name not in _PENALTY_WINDOWS
        if matters and getattr(body, name) not in (None, *no_ops):
            raise unsupported(name, _HINTS.get(name, ""))
