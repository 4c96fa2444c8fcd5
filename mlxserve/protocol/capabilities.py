"""A model's task, and the inputs that it accepts."""

from typing import Literal

# Maps "image" (which covers video) or "audio" to the reason that a chat model refuses it.
# A supported kind has no key.
UnsupportedInputs = dict[str, str]

# "speech" is speech to text, and "tts" is text to speech. "diarization" says who spoke when.
# "turn" says whether a speaker who has paused is finished.
# A drafter serves no request: it only proposes tokens for another model.
TaskName = Literal["chat", "speech", "tts", "diarization", "turn", "embedding", "rerank", "drafter"]


def modalities(task: TaskName, unsupported: UnsupportedInputs) -> list[str]:
    """The kinds of input that a model accepts, as GET /models lists them."""
    if task in ("speech", "diarization", "turn"):
        return ["audio"]
    if task != "chat":
        return ["text"]
    kinds = ["text"]
    if "image" not in unsupported:
        kinds += ["image", "video"]
    if "audio" not in unsupported:
        kinds.append("audio")
    return kinds
