"""Reads chat templates as text, without a model library."""

from pathlib import Path

from mlxserve.hub.checkpoint.files import read_json
from mlxserve.protocol.errors import Fault, ServeError

# The tags that open and close each family's reasoning, by the string that identifies them in a
# template or a vocabulary. A worker parses replies with these.
REASONING_TAGS = {
    "<|channel|>": ("<|channel|>analysis<|message|>", "<|end|>"),
    "<channel|>": ("<|channel>thought", "<channel|>"),
    "[/THINK]": ("[THINK]", "[/THINK]"),
    "</seed:think>": ("<seed:think>", "</seed:think>"),
    "</longcat_think>": ("<longcat_think>", "</longcat_think>"),
    "<|END_THINKING|>": ("<|START_THINKING|>", "<|END_THINKING|>"),
    "<|close|>": ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    "</think>": ("<think>", "</think>"),
}
# The template variables that a request's reasoning options set.
REASONING_VARIABLES = frozenset({"enable_thinking", "reasoning_effort"})


def read_chat_template(path: str) -> str:
    """The template that `--chat-template` names: a Jinja file, or a checkpoint's JSON file."""
    file = Path(path).expanduser()

    def refusal(cause: str) -> ServeError:
        return ServeError(f"--chat-template {file} {cause}", Fault.BROKEN_CHECKPOINT)

    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise refusal("is not UTF-8 text: save it as UTF-8") from None
    if file.suffix.lower() == ".json":
        text = _default(read_json(file).get("chat_template"))
    if "messages" not in text or "{{" not in text:
        raise refusal("holds no Jinja chat template: nothing in it writes `messages`")
    return text


def own_chat_template(folder: Path) -> str:
    """A checkpoint's template, or "" if it has none."""
    jinja = folder / "chat_template.jinja"
    if jinja.is_file():
        return jinja.read_text("utf-8", "replace")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        template = _default(read_json(folder / name, required=False).get("chat_template"))
        if template:
            return template
    return ""


def can_chat(folder: Path) -> bool:
    """Whether a checkpoint has a template, or names one that mlx-lm keeps as code."""
    config = read_json(folder / "tokenizer_config.json", required=False)
    return bool(own_chat_template(folder) or config.get("chat_template_type"))


def thinks(template: str) -> bool:
    """Whether a template's source mentions reasoning, by its tags or by a variable for it."""
    openers = [opener for opener, _ in REASONING_TAGS.values()]
    return any(text in template for text in (*REASONING_TAGS, *openers, *REASONING_VARIABLES))


def _default(template: object) -> str:
    """A template's text, or that of the default one in a list of named templates."""
    if isinstance(template, list):
        named = (item for item in template if isinstance(item, dict))
        template = {item.get("name"): item.get("template") for item in named}.get("default")
    return template if isinstance(template, str) else ""
