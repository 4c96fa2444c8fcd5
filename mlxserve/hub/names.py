"""Parses Hugging Face ids, and words the advice for names that are not one."""

import re
import shlex
from urllib.parse import quote

from mlxserve.core.errors import ServeError

# The repository org/name has the folder models--org--name in the Hugging Face cache.
HUB_PREFIX = "models--"
SUGGESTED_MODEL = "mlx-community/Qwen3-4B-4bit"
USE_MLX = "use an MLX or safetensors copy, such as those at https://huggingface.co/mlx-community"

_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_URL = re.compile(rf"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/{_ID}(?:/|/tree/main/?)?")


def hub_id(name: str) -> str | None:
    """The repository id in `name`, which may be an id or the URL of a model's page."""
    found = _URL.fullmatch(name) or re.fullmatch(_ID, name)
    return found["id"] if found and "--" not in found["id"] and ".." not in found["id"] else None


def require_hub_id(name: str) -> str:
    """Like `hub_id`, but raises an error with advice if `name` cannot be pulled."""
    if (repository := hub_id(name)) is None or name.endswith(".gguf"):
        raise ServeError(not_an_id(name))
    return repository


def not_an_id(name: str) -> str:
    """The message for a name that is not a repository id, with a link to search the Hub."""
    if "gguf" in name.lower():
        return gguf_refusal(name)
    # Ollama's names look like llama3.2:3b.
    search = quote(name.rpartition("/")[2].replace(":", " ").removesuffix(" latest"))
    return (
        f"{name!r} is not a Hugging Face id, such as {SUGGESTED_MODEL}: "
        f"find one at https://huggingface.co/models?library=mlx&search={search}"
    )


def gguf_refusal(name: str) -> str:
    """The message for a model in GGUF."""
    return f"{name} is GGUF, which mlxserve does not read: {USE_MLX}"


def command(*words: str) -> str:
    """Format an mlxserve command for a message, quoted so that it can be pasted."""
    return f"`{shlex.join(['mlxserve', *words])}`"
