"""Reads chat templates as text, without a model library."""

from pathlib import Path

from mlxserve.hub.checkpoint.files import read_json
from mlxserve.protocol.errors import Fault, ServeError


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
    if (jinja := folder / "chat_template.jinja").is_file():
        return jinja.read_text("utf-8", "replace")
    names = ("chat_template.json", "processor_config.json", "tokenizer_config.json")
    found = (read_json(folder / name, required=False).get("chat_template") for name in names)
    return next(filter(None, map(_default, found)), "")


def can_chat(folder: Path) -> bool:
    """Whether a checkpoint has a template, or names one that mlx-lm keeps as code."""
    config = read_json(folder / "tokenizer_config.json", required=False)
    return bool(own_chat_template(folder) or config.get("chat_template_type"))


def _default(template: object) -> str:
    """A template's text, or that of the default one in a list of named templates."""
    if isinstance(template, list):
        named = (item for item in template if isinstance(item, dict))
        template = {item.get("name"): item.get("template") for item in named}.get("default")
    return template if isinstance(template, str) else ""
