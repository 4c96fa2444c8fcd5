"""What `mlxserve tune` and the process that it measures say to each other, and what it finds."""

from typing import Literal

from msgspec import Struct

from mlxserve.settings.declared import Settings

# By an optimization's name: a number whose meaning is its own, such as a threshold or a size.
# One that is left out is at its default.
Choices = dict[str, int]
OFF = 0
# About how long a tuning measures.
DEFAULT_SECONDS = 120

COMMAND_BUFFERS = "command_buffers"
BUFFER_VARIABLES = ("MLX_MAX_MB_PER_BUFFER", "MLX_MAX_OPS_PER_BUFFER")

WorkloadKind = Literal["decode", "drafts", "short_prefill", "long_prefill", "long_attention"]


def default_choices(settings: Settings) -> Choices | None:
    """The choices of a model that has no tuning. None is for no optimization at all."""
    return {} if settings.optimizations else None


def environment_for(choices: Choices) -> dict[str, str]:
    """The variables that a process must be started with, since MLX reads them only once."""
    megabytes = choices.get(COMMAND_BUFFERS, OFF)
    if megabytes == OFF:
        return {}
    # MLX's own limits are equal too. A buffer is submitted when it reaches either.
    return dict.fromkeys(BUFFER_VARIABLES, str(megabytes))


class Workload(Struct, frozen=True):
    """A piece of work that is timed."""

    kind: WorkloadKind
    # The tokens in all, and those that one of its passes can be counted on to have.
    tokens: int
    pass_tokens: int

    @property
    def label(self) -> str:
        match self.kind:
            case "decode":
                return "decoding"
            case "drafts":
                return f"drafted steps of {self.pass_tokens} tokens"
            case "long_attention":
                return f"attention after {self.tokens:,} tokens"
        return f"prefill of {self.tokens:,} tokens"


class Candidate(Struct, frozen=True):
    """One choice of an optimization, and the workloads whose passes it changes."""

    choice: int
    description: str
    workloads: list[Workload]
    # Whether it is tried against the candidate before it, and only if that one has won.
    is_step: bool = False


class MakePlan(Struct, tag=True):
    """Size the workloads for this device, and list what is worth trying."""


class Plan(Struct, tag=True):
    """Answers MakePlan."""

    dtype: str
    workloads: list[Workload]
    # By optimization, in the order in which to try them.
    candidates: dict[str, list[Candidate]]
    # The optimizations that have nothing to try here, each with the reason.
    skipped: dict[str, str]
    # The most memory that optimizations may add.
    spare_bytes: int


class Check(Struct, tag=True):
    """Compare the model under these choices with the unchanged one, at these workloads' sizes."""

    choices: Choices
    workloads: list[Workload]


class Checked(Struct, tag=True):
    """Answers Check."""

    # Why the choices must not be used, if so.
    fault: str | None
    # The optimizations that they put in use, each with what it does.
    in_use: dict[str, str] = {}


class Measure(Struct, tag=True):
    """Time one workload once."""

    choices: Choices
    workload: Workload


class Sample(Struct, tag=True):
    """Answers Measure."""

    tokens_per_second: float
    peak_bytes: int


class Gain(Struct, frozen=True):
    """How a change did on one workload."""

    workload: str
    # In tokens per second, without it and with it.
    before: float
    after: float
    # By how much the ratio of those may be off, as a fraction.
    noise: float
    verdict: Literal["faster", "slower", "same"]


class Trial(Struct, frozen=True):
    """What became of one candidate."""

    optimization: str
    description: str
    kept: bool
    reason: str
    gains: list[Gain] = []


class Float16(Struct, frozen=True):
    """What `--dtype float16` would gain. It changes rounding, so only the owner turns it on."""

    gains: list[Gain]
    is_faster: bool
    # None if `verify` was not run, since there was nothing to gain.
    verify_passed: bool | None
    fault: str | None = None


class Tuning(Struct, kw_only=True):
    """The result of `mlxserve tune`."""

    choices: Choices
    # The optimizations in use with those, the defaults included, each with what it does.
    in_use: dict[str, str]
    # The memory that they add to the defaults' peak.
    extra_bytes: int = 0
    # The defaults against the choices, measured anew.
    gains: list[Gain] = []
    trials: list[Trial] = []
    skipped: dict[str, str] = {}
    float16: Float16 | None = None

    @property
    def summary(self) -> str:
        """What is in use, in a line."""
        parts = [f"{name} ({description})" for name, description in self.in_use.items()]
        return ", ".join(parts) or "no optimization"


class Progress(Struct, frozen=True):
    """How far a tuning has come."""

    stage: str
    fraction: float
