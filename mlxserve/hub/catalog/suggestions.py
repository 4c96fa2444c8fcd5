"""A short list of models to start with, chosen for the memory that there is."""

from dataclasses import dataclass

from mlxserve.hub.checkpoint.footprint import footprint
from mlxserve.hub.names import SUGGESTED_MODEL
from mlxserve.protocol.capabilities import TaskName

# A suggestion leaves the rest of the memory limit for a long conversation.
_SHARE_OF_MEMORY = 0.75


@dataclass(frozen=True)
class Suggestion:
    """A model and what it is for. Its size is rough: a pull's verdict has the exact one."""

    id: str
    task: TaskName
    purpose: str
    size_bytes: int


# For each purpose, models and their sizes in GB, the best first.
_CHOICES: list[tuple[TaskName, str, dict[str, float]]] = [
    (
        "chat",
        "Everyday chat, with reasoning and tools",
        {
            SUGGESTED_MODEL: 2.1,
            "mlx-community/Qwen3-1.7B-4bit": 0.9,
            "mlx-community/Qwen3-0.6B-4bit": 0.33,
        },
    ),
    (
        "chat",
        "A first answer soon: tiny, and often wrong",
        {"HuggingFaceTB/SmolLM2-135M-Instruct": 0.25},
    ),
    (
        "chat",
        "Better answers, for a longer download",
        {
            "mlx-community/Qwen3-30B-A3B-4bit": 16,
            "mlx-community/Qwen3-14B-4bit": 7.8,
            "mlx-community/Qwen3-8B-4bit": 4.3,
        },
    ),
    ("chat", "Coding agents", {"mlx-community/Qwen3-Coder-30B-A3B-Instruct-4bit": 16}),
    (
        "chat",
        "Questions about pictures and video",
        {
            "mlx-community/Qwen3-VL-4B-Instruct-4bit": 2.9,
            "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": 0.96,
        },
    ),
    ("speech", "Transcription", {"openai/whisper-small": 0.9, "openai/whisper-tiny": 0.14}),
    ("embedding", "Embeddings, for search", {"sentence-transformers/all-MiniLM-L6-v2": 0.085}),
]


def suggestions(memory_limit: int) -> list[Suggestion]:
    """The best model that fits for each purpose. The first is the one to start with."""
    found = []
    for task, purpose, models in _CHOICES:
        for name, gigabytes in models.items():
            size = int(gigabytes * 2**30)
            if footprint(size) <= memory_limit * _SHARE_OF_MEMORY:
                found.append(Suggestion(name, task, purpose, size))
                break
    return found
