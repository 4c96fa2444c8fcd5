"""What `mlxserve train-drafter` and the process that holds the model say to each other."""

from typing import Literal

from msgspec import Struct

from mlxserve.settings.declared import Settings

# The subfolder of a head's folder that holds an unfinished training.
WORK_FOLDER = "training"


class Train(Struct, frozen=True):
    """Asks for a head for the model at `path`."""

    path: str
    name: str
    settings: Settings
    output: str
    seconds: float
    # The user's own prompts, by the number of the line that each is on.
    prompts: dict[int, str]


class Progress(Struct, frozen=True, tag=True):
    """How far a training has come, with the time before any interruption counted in."""

    stage: Literal["answering", "training", "measuring"]
    seconds: float
    tokens: int
    # In recent steps, how often the head's most likely token was also the model's.
    agreement: float | None = None


class TrainingReport(Struct, frozen=True, tag=True):
    """What was trained, and how it did on the held-out prompts."""

    parameters: int
    tokens: int
    epochs: float
    drafted: int
    accepted: int
    tokens_per_pass: float
    # Tokens per second, with the head and without it.
    speed: float
    plain_speed: float
