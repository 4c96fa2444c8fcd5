"""Options that would change the answer and that we cannot honour. Unknown fields are hints."""

from typing import TYPE_CHECKING, Any

import msgspec

from mlxserve.core.errors import Fault, ServeError

# Each with the values that ask for nothing, which clients send as a matter of course.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"}, {}),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "reasoning_effort": (),
    "enable_thinking": (),
    "verbosity": ("medium",),
    "best_of": (1,),
    "echo": (False,),
    # What llama-server, vLLM and mlx-lm add to OpenAI's fields.
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template": (),
    "repeat_last_n": (-1,),
    "repetition_context_size": (),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "grammar": ("",),
    "json_schema": (),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "typical_p": (1,),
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
_TEMPLATE_HINT = "; a template's own switches go in `chat_template_kwargs`"
_HINTS = {"reasoning_effort": _TEMPLATE_HINT, "enable_thinking": _TEMPLATE_HINT}

if TYPE_CHECKING:

    class Refused(msgspec.Struct): ...

else:
    # A base of the bodies, so that one pass over a large body reads these too.
    Refused = msgspec.defstruct("Refused", [(name, Any, None) for name in _NEUTRAL], kw_only=True)


def refuse_unsupported(body: Refused, penalises_repeats: bool) -> None:
    for name, neutral in _NEUTRAL.items():
        matters = penalises_repeats or name not in _PENALTY_WINDOWS
        if matters and getattr(body, name) not in (None, *neutral):
            raise unsupported(name, _HINTS.get(name, ""))


def unsupported(field: str, detail: str = "") -> ServeError:
    return ServeError(f"`{field}` is not supported{detail}", Fault.UNSUPPORTED, field)
