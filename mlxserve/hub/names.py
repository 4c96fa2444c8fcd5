"""Models' names as people type them, and the advice for a name that means no model."""

import fnmatch
import re
import shlex
from collections.abc import Iterable
from urllib.parse import quote, unquote

from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import ServeError

# The repository org/name has the folder models--org--name in the Hugging Face cache.
HUB_PREFIX = "models--"
SUGGESTED_MODEL = "mlx-community/Qwen3-4B-4bit"
USE_MLX = "use an MLX or safetensors copy, such as those at https://huggingface.co/mlx-community"
# OpenAI's names, which clients send by default. The first that matches gives a name's task.
_STOCK_NAMES: dict[str, TaskName] = {
    r"whisper-\d|gpt-.*\b(transcribe|whisper)\b.*": "speech",
    r"tts-\d(-.*)?|gpt-.*\btts\b.*": "tts",
    r"gpt-(realtime\b|[3-9]).*": "chat",
}

_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_URL = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/{_ID}"
    r"(?:/(?:tree|commit)/(?P<revision>[^?#]+?))?/?(?:[?#].*)?"
)
_ID_AT_REVISION = re.compile(rf"{_ID}(?:@(?P<revision>.+))?")
# A branch, tag or commit. It becomes a path in the cache, so no part may be empty or hidden.
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
MAIN = "main"


def spellings(name: str) -> list[str]:
    """A name as it was typed, and then without the tag and the host that Ollama's clients add."""
    untagged = name.removesuffix(":latest")
    return list(dict.fromkeys([name, untagged, untagged.removeprefix("hf.co/")]))


def stock_task(name: str) -> TaskName | None:
    """The task of a name in OpenAI's style, which means the one model that has that task."""
    for pattern, task in _STOCK_NAMES.items():
        if re.fullmatch(pattern, name[:100], re.IGNORECASE):
            return task
    return None


def aliased(name: str, aliases: Iterable[tuple[str, str]]) -> str:
    """The model of the first --alias that matches a name, or else the name."""
    for pattern, model in aliases:
        if fnmatch.filter(spellings(name.casefold()), pattern.casefold()):
            return model
    return name


def short_name(name: str) -> str:
    """A model's name without its publisher."""
    repository, at, revision = name.partition("@")
    return repository.rpartition("/")[2] + at + revision


def ambiguous(name: str, candidates: list[str]) -> str:
    """The message for a name that could mean several models."""
    return f"{name} could be {' or '.join(candidates)}: say which"


def hub_id(name: str) -> str | None:
    """The id in `name`, as org/name or org/name@revision. `name` may be the URL of its page."""
    found = _URL.fullmatch(name) or _ID_AT_REVISION.fullmatch(name)
    if not found or "--" in found["id"] or ".." in found["id"]:
        return None
    revision = unquote(found["revision"] or MAIN)
    return at_revision(found["id"], revision) if _REVISION.fullmatch(revision) else None


def at_revision(repository: str, revision: str) -> str:
    """The name of one revision of a repository."""
    return repository if revision == MAIN else f"{repository}@{revision}"


def require_hub_id(name: str) -> str:
    """Like `hub_id`, but raises an error with advice if `name` cannot be pulled."""
    repository = hub_id(name)
    if repository is None or name.endswith(".gguf"):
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
