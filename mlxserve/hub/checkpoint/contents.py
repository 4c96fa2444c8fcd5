"""Which of a checkpoint's files a loader may open, and a stamp that changes when those do."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from mlxserve.hub.checkpoint.files import matching
from mlxserve.hub.checkpoint.voices import VOICE_FILE
from mlxserve.hub.checkpoint.weights import CODEC, FLOAT32_COPY, Listing

ADAPTER_FILE = "adapters.safetensors"
PEFT_ADAPTER_FILE = "adapter_model.safetensors"
# `am.mvn` is how SenseVoice normalises its input.
_BESIDE_WEIGHTS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "vocab.*", "am.mvn")
_UNUSED = (FLOAT32_COPY, "*.fp32.json", "*.bin.index*.json", "trainer_state.json", ".*")
# The other text files are licences and logs.
_VOCABULARY_TEXTS = ("vocab.txt", "merges.txt", "*tokens.txt")
# Subfolders that are checkpoints of their own: a sentence-transformers model's later modules, and
# the codecs of Qwen3-TTS and MiMo.
_PART_FOLDER = rf"\d+_\w+|{CODEC}|audio_tokenizer"
_TEMPLATE_FOLDER = "additional_chat_templates|tokenizer-compat"
_NESTED = re.compile(
    rf"({_PART_FOLDER})/(config\.json|model[\w.-]*\.safetensors)"
    rf"|({_TEMPLATE_FOLDER})/[\w.-]+\.jinja|tokenizer-compat/[\w.-]+\.json|{VOICE_FILE.pattern}"
)
_OPENED_FOLDER = re.compile(rf"{_PART_FOLDER}|{_TEMPLATE_FOLDER}|voices|embeddings")


def supporting_files(names: Iterable[str]) -> list[str]:
    """Of a checkpoint's files, those that a loader may open besides its weights and its code."""
    supporting = []
    for name in names:
        if "/" not in name and matching([name], *_BESIDE_WEIGHTS):
            if not matching([name], *_UNUSED):
                supporting.append(name)
        elif _NESTED.fullmatch(name):
            supporting.append(name)
    return supporting


def is_opened_folder(name: str) -> bool:
    """Whether a loader is meant to look into a subfolder of this name."""
    return bool(_OPENED_FOLDER.fullmatch(name))


def file_states(folder: Path) -> dict[str, os.stat_result]:
    """The state of each file that a model's or an adapter's answers can depend on.

    Nothing else counts, so that neither Finder nor a training run's log reloads a model.
    """
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return {}
    for subfolder in filter(is_opened_folder, list(names)):
        names += [f"{subfolder}/{file.name}" for file in (folder / subfolder).glob("*")]
    counted = [
        *Listing.of_folder(folder).tensor_files(),
        *matching(names, "[!.]*.py", ADAPTER_FILE, PEFT_ADAPTER_FILE),
    ]
    for name in supporting_files(names):
        if not name.endswith(".txt") or matching([name], *_VOCABULARY_TEXTS):
            counted.append(name)
    states = {}
    for name in sorted(counted):
        with contextlib.suppress(FileNotFoundError):
            states[name] = (folder / name).stat()
    return states


def stamp(folder: Path) -> int:
    """A number that changes when a file that counts is written, replaced, added or removed.

    It ignores a file's ctime, which a backup changes. It is valid only in this process.
    """
    states = [
        (name, status.st_ino, status.st_size, status.st_mtime_ns)
        for name, status in file_states(folder).items()
    ]
    return hash(tuple(states))
