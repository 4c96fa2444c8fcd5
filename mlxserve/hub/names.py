"""Models' names as people type them, and the advice for a name that means no model."""

import fnmatch
import re
import shlex
from collections.abc import Iterable
from urllib.parse import unquote

from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.errors import Fault, ServeError

# The repository org/name has the folder models--org--name in the Hugging Face cache.
HUB_PREFIX = "models--"
SUGGESTED_MODEL = "mlx-community/Qwen3-4B-4bit"
USE_MLX = "use an MLX or safetensors copy, such as those at https://huggingface.co/mlx-community"
_GGUF = "GGUF, which mlxserve does not read"
# OpenAI's names, which clients send by default. The first that matches gives a name's task.
_STOCK_NAMES: dict[str, TaskName] = {
    r"whisper-\d|gpt-.*\b(transcribe|whisper)\b.*": "speech",
    r"tts-\d(-.*)?|gpt-.*\btts\b.*": "tts",
    r"gpt-(realtime\b|[3-9]).*": "chat",
}

_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_HOST = r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/"
_URL = re.compile(rf"{_HOST}{_ID}(?:/(?:tree|commit)/(?P<revision>[^?#]+?))?/?(?:[?#].*)?")
_OLLAMA_HOST = r"(?:https?://)?(?:ollama\.com|registry\.ollama\.ai)/"
_ID_AT_REVISION = re.compile(rf"{_ID}(?:@(?P<revision>.+))?")
# A branch, tag or commit. It becomes a path in the cache, so no part may be empty or hidden.
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
MAIN = "main"


class ForeignNameError(ServeError):
    """A name means nothing that can be pulled, but there may be MLX conversions of what it means.

    `cause` is the message without its advice, for whoever has conversions to offer instead.
    """

    def __init__(self, name: str, message: str, cause: str, fault: Fault = Fault.INVALID) -> None:
        super().__init__(message, fault)
        self.name = name
        self.cause = cause

    @classmethod
    def for_gguf(cls, name: str) -> "ForeignNameError":
        return cls(name, gguf_refusal(name), f"{name} is {_GGUF}")

    @classmethod
    def for_name(cls, name: str) -> "ForeignNameError":
        if "gguf" in name.lower():
            return cls.for_gguf(name)
        return cls(name, not_an_id(name), f"{name!r} is not a Hugging Face id")

    def adding(self, sentence: str) -> ServeError:
        """A plain error, whose message goes on with why nothing is offered."""
        stop = "" if self.message.endswith("?") else "."
        return ServeError(f"{self.message}{stop} {sentence}", self.fault)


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
        raise ForeignNameError.for_name(name)
    return repository


def without_host(name: str) -> str:
    """A name without the address of Hugging Face, or of Ollama's library, that may lead it."""
    return re.sub(rf"^({_HOST}|{_OLLAMA_HOST})", "", name)


def is_foreign(name: str) -> bool:
    """Whether a name has Ollama's address or its kind of tag, or says that it is GGUF."""
    return bool(re.match(_OLLAMA_HOST, name)) or ":" in without_host(name) or "gguf" in name.lower()


def not_an_id(name: str) -> str:
    """The message for a name that is not a repository id."""
    if "gguf" in name.lower():
        return gguf_refusal(name)
    return (
        f"{name!r} is not a Hugging Face id, such as {SUGGESTED_MODEL}: "
        "`mlxserve search WORDS` finds one"
    )


def gguf_refusal(name: str) -> str:
    """The message for a model in GGUF."""
    return f"{name} is {_GGUF}: {USE_MLX}"


def command(*words: str) -> str:
    """Format an mlxserve command for a message, quoted so that it can be pasted."""
    return f"`{shlex.join(['mlxserve', *words])}`"
