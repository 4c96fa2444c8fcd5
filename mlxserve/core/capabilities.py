"""A model's task, and the inputs that it accepts."""

from typing import Literal

# Why a chat model cannot take "image" (and so video) or "audio". What it can take has no entry.
UnsupportedInputs = dict[str, str]

TaskName = Literal["chat", "speech", "embedding", "rerank"]

WITH_ADAPTER: UnsupportedInputs = dict.fromkeys(
    ("image", "audio"), "with an adapter it takes only text"
)


def modalities(task: TaskName, lacking: UnsupportedInputs) -> list[str]:
    if task != "chat":
        return ["audio" if task == "speech" else "text"]
    return [
        "text",
        *["image", "video"] * ("image" not in lacking),
        *["audio"] * ("audio" not in lacking),
    ]
