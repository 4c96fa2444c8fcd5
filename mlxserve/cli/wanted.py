"""Which repository a name means, and which of its files a model needs."""

import re
from fnmatch import fnmatchcase
from urllib.parse import quote

from mlxserve.cli.library import FIRST_MODEL, USE_MLX, gguf_refusal
from mlxserve.core.errors import ServeError
from mlxserve.hub.files import SECOND_COPY, WEIGHT_PATTERNS

_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_ADDRESS = re.compile(rf"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/{_ID}(?:/|/tree/main/?)?")
_SMALL = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt")
_UNUSED = (SECOND_COPY, "*.fp32.json", "*.bin.index*.json", "trainer_state.json", ".*")
# A sentence-transformers model's later stages, and a tokenizer's other templates.
_NESTED = re.compile(
    r"\d+_\w+/(config\.json|model\.safetensors)|additional_chat_templates/[\w.-]+\.jinja"
)


def hub_id(name: str) -> str | None:
    """From an id, or from the address of a model's page."""
    found = _ADDRESS.fullmatch(name) or re.fullmatch(_ID, name)
    return found["id"] if found and "--" not in found["id"] and ".." not in found["id"] else None


def not_an_id(name: str) -> str:
    if "gguf" in name.lower():
        return gguf_refusal(name)
    # Ollama's names look like llama3.2:3b.
    search = quote(name.rpartition("/")[2].replace(":", " ").removesuffix(" latest"))
    return (
        f"{name!r} is not a Hugging Face id, such as {FIRST_MODEL}: "
        f"find one at https://huggingface.co/models?library=mlx&search={search}"
    )


def needed_files(repository: str, names: list[str], with_code: bool) -> tuple[list[str], list[str]]:
    """The weights, and the other files."""
    top = [name for name in names if "/" not in name and not _matching([name], *_UNUSED)]
    # As the loader does, take only the first kind that is there.
    weights = next(filter(None, (_matching(top, pattern) for pattern in WEIGHT_PATTERNS)), [])
    if not weights or "config.json" not in top:
        raise ServeError(_why_no_model(repository, names))
    others = _matching(top, *_SMALL) + list(filter(_NESTED.fullmatch, names))
    return weights, others + code_files(names) * with_code


def code_files(names: list[str]) -> list[str]:
    return [name for name in names if name.endswith(".py") and "/" not in name]


def _matching(names: list[str], *patterns: str) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, each) for each in patterns)]


def _why_no_model(repository: str, names: list[str]) -> str:
    if _matching(names, "*.gguf"):
        return gguf_refusal(repository)
    if "adapter_config.json" in names:
        return (
            f"{repository} is a LoRA adapter, not a model: pull its base model, and fetch the "
            f"adapter with `hf download {repository} --local-dir FOLDER`"
        )
    lack = "model.safetensors" if "config.json" in names else "config.json"
    return f"{repository} has no {lack}, so mlxserve cannot load it: {USE_MLX}"
