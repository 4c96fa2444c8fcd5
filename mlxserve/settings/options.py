"""What the declaration of a setting says, besides its name and its default."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, get_args

from mlxserve.protocol.capabilities import TaskName
from mlxserve.settings.types import ValueType

# How hard a model reasons, from least to most.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)


class Edit(Enum):
    """What it takes for a running server to apply an edit of a setting."""

    # The front reads the setting for each request.
    NOTHING = auto()
    # A worker reads it once, so the model is loaded again.
    RELOAD = auto()
    # The server's sockets, its stores or its choice of models are built from it.
    RESTART = auto()


class Affects(Enum):
    """What a setting changes for a request.

    It decides whether a running server can stand in for a command's own copy of a model.
    """

    # The server's value must be the command's.
    ANSWERS = auto()
    # For these two, it must be only if the command was given the setting.
    SPEED = auto()
    ACCEPTED_MEDIA = auto()
    # The server's value does not matter to a command.
    SERVER = auto()


@dataclass(frozen=True)
class Option:
    """The declaration of one setting."""

    help: str
    type: ValueType
    # Whether a model's section of the settings file may have it.
    per_model: bool
    edit: Edit = Edit.NOTHING
    affects: Affects = Affects.SERVER
    # The tasks of the models to which it makes a difference.
    tasks: tuple[TaskName, ...] = get_args(TaskName)
    # The default in words, where its value does not say it all.
    default_help: str | None = None
    repeatable: bool = False
    # Whether it is a flag only of `serve`, and not of every command that loads a model.
    server_only: bool = False
    # Whether it can suit only one model, and so never a whole folder of them.
    for_one_model: bool = False
    # Whether a LoRA adapter takes it from the section of its base model.
    inherited: bool = True


def server_setting(default: Any, help: str, type: ValueType, **more: Any) -> Any:
    """Declare a field of Settings that holds for a whole server. `more` is for its Option."""
    return field(default=default, metadata={"option": Option(help, type, False, **more)})


def model_setting(
    default: Any, help: str, type: ValueType, *, edit: Edit, affects: Affects, **more: Any
) -> Any:
    """Declare a field of Settings that each model may have a value of its own for."""
    option = Option(help, type, True, edit, affects, **more)
    return field(default=default, metadata={"option": option})
