"""What the front and a worker say over their socket pair.

A frame is a 4-byte length and MessagePack. The front sends (channel, command); the worker sends
a Report of (channel, answer) pairs, and one Report holds a step of all its sequences. A channel is
one conversation: a command and its answer, or any number of Attach, then Prepare, Start and the
events that follow.
"""

from typing import Any

import msgspec
from msgspec import Struct

from mlxserve.core.capabilities import TaskName, UnsupportedInputs
from mlxserve.core.encoding import EncodeRequest, EncodeResult
from mlxserve.core.errors import Fault
from mlxserve.core.events import Event
from mlxserve.core.parts import VisionSpec
from mlxserve.core.request import Request, Sampling
from mlxserve.core.settings import Settings
from mlxserve.core.speech import SpeechEvent, TranscriptionOptions

HEADER_BYTES = 4
# For what concerns the whole worker. A failure here says why it is about to exit.
NO_CHANNEL = -1


class Open(Struct, tag=True):
    """Check a checkpoint and read its tokenizer, but not its weights."""

    path: str
    settings: Settings
    task: TaskName = "chat"


class Opened(Struct, tag=True):
    weight_bytes: int
    context_length: int | None
    chat_template: str | None
    sampling: Sampling
    unsupported_inputs: UnsupportedInputs = {}
    vision_spec: VisionSpec = VisionSpec()
    takes_token_ids: bool = True
    markers: dict[str, str] = {}
    end_token: int | None = None
    # What Metal recommends.
    working_set: int | None = None


class Load(Struct, tag=True):
    """Bring the weights into memory and start the engine."""


class Rank(Struct):
    host: str
    pid: int
    weight_bytes: int


class Loaded(Struct, tag=True):
    device: str
    dtype: str
    # Why the model decodes one sequence at a time, if it does.
    unbatched_because: str | None
    # How it is divided among machines, if it is.
    sharding: str | None = None
    ranks: list[Rank] = []
    on_gpu: bool = False


class SetCacheBudget(Struct, tag=True):
    """The memory that sequences and cached prefixes may take from now on."""

    size: int


class Attach(Struct, tag=True):
    """One picture's or sound's bytes. A message each, for all at once would stall the front."""

    digest: bytes
    content: bytes


class Accepted(Struct, tag=True):
    pass


class Prepare(Struct, tag=True):
    """Validate and tokenize a request, and hold it until Start or Cancel."""

    request: Request | EncodeRequest


class Prepared(Struct, tag=True):
    prompt_tokens: int


class Start(Struct, tag=True):
    pass


class Cancel(Struct, tag=True):
    pass


class CheckTranscription(Struct, tag=True):
    """Whether a speech model can do this, asked before its weights are loaded."""

    options: TranscriptionOptions


class ConfigureTranscription(Struct, tag=True):
    """Begin to transcribe on this channel, or change how."""

    options: TranscriptionOptions


class AppendAudio(Struct, tag=True):
    pcm: bytes


class CommitAudio(Struct, tag=True):
    pass


class ClearAudio(Struct, tag=True):
    pass


class Render(Struct, tag=True):
    request: Request


class Tokenize(Struct, tag=True):
    text: str
    add_special: bool


class Detokenize(Struct, tag=True):
    tokens: list[int]


class TextResult(Struct, tag=True):
    text: str


class TokensResult(Struct, tag=True):
    tokens: list[int]
    pieces: list[bytes]


class Failed(Struct, tag=True):
    message: str
    fault: Fault
    field: str | None


class Stats(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    prefix_cache_bytes: int = 0
    peak_memory_bytes: int = 0
    sequence_bytes: int = 0
    generated_tokens: int = 0
    # What the oldest sequence needs, what all do, and when the oldest came, by the monotonic clock.
    need: tuple[int, int, float] = (0, 0, 0.0)


SpeechCommand = ConfigureTranscription | AppendAudio | CommitAudio | ClearAudio
Command = (
    SpeechCommand
    | CheckTranscription
    | Open
    | Load
    | SetCacheBudget
    | Attach
    | Prepare
    | Start
    | Cancel
    | Render
    | Tokenize
    | Detokenize
)
Answer = (
    Opened
    | Loaded
    | Accepted
    | Prepared
    | TextResult
    | TokensResult
    | Failed
    | Event
    | SpeechEvent
    | EncodeResult
)


class Report(Struct):
    answers: list[tuple[int, Answer]]
    # Only the engine sends these, so their arrival also shows that it is making progress.
    stats: Stats | None = None


decode_command = msgspec.msgpack.Decoder(tuple[int, Command]).decode
decode_report = msgspec.msgpack.Decoder(Report).decode


def scratch_prefix(pid: int) -> str:
    """Of a worker's temporary folders, which the front removes if it could not."""
    return f"mlxserve-worker-{pid}-"


def frame(message: Any) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return len(payload).to_bytes(HEADER_BYTES) + payload
