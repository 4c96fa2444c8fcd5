"""The one description of a checkpoint, which the front and the workers share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxserve.hub.checkpoint.detect import text_only
from mlxserve.hub.checkpoint.files import shown
from mlxserve.hub.checkpoint.footprint import CacheShape
from mlxserve.hub.checkpoint.libraries import mlx_lm_builds
from mlxserve.protocol.capabilities import TaskName, UnsupportedInputs
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.request import Sampling


# Compared by identity, so that it can be part of a cache's key.
@dataclass(eq=False)
class Checkpoint:
    """What a checkpoint's files say about it, whatever its name and its settings.

    `inspect_checkpoint` fills it in, and nothing changes it afterwards. A broken checkpoint has the
    facts that were read before its fault was found.
    """

    folder: Path
    # Its config.json, with `model_type` filled in if that had to be inferred.
    config: dict[str, Any] = field(default_factory=dict)
    task: TaskName = "chat"
    # Its `model_type`.
    family: str = ""
    drafter_kind: str | None = None
    precision: str | None = None
    # The longest input that it was trained on, if it says.
    context_length: int | None = None
    unsupported_inputs: UnsupportedInputs = field(default_factory=text_only)
    cache_shape: CacheShape = field(default_factory=CacheShape)
    # The size of its weights as they are stored, and as they would be in float32.
    stored_bytes: int = 0
    float32_bytes: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    # The file that asks to run the checkpoint's own Python code, if it cannot load without.
    remote_code_file: Path | None = None
    # Why its family or its quantization cannot do its task here, even if its files are sound.
    unsupported: str | None = None
    # The message for the first file that was found to be missing or damaged.
    fault: str | None = None

    @property
    def is_in_mlx_lm(self) -> bool:
        """Whether mlx-lm can build its architecture."""
        return mlx_lm_builds(self.config)

    @property
    def why_unloadable(self) -> str | None:
        """What stops it from loading under any settings, if anything does."""
        return self.unsupported or self.fault

    def why_untrusted(self, trust_remote_code: bool) -> str | None:
        """The message for a checkpoint that needs its own code, if this setting forbids that."""
        if self.remote_code_file is None or trust_remote_code:
            return None
        return (
            f"{shown(self.remote_code_file)} asks to run the checkpoint's own Python code; "
            "allow that with --trust-remote-code"
        )

    def require_readable(self, trust_remote_code: bool) -> None:
        """Raise unless its files are whole, and may be given to a loader."""
        untrusted = self.why_untrusted(trust_remote_code)
        if untrusted:
            raise ServeError(untrusted, Fault.UNSUPPORTED)
        if self.fault:
            raise ServeError(self.fault, Fault.BROKEN_CHECKPOINT)
