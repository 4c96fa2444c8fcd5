"""The messages between the front and a worker, over their socket pair.

A frame is a 4-byte length and MessagePack. The front sends (channel, command). The worker sends a
Report of (channel, answer) pairs, and one Report holds a step of all its sequences. A channel is
one exchange: either a command and its answer, or any number of Attach, then Prepare, Start and the
events that follow.
"""

from typing import Any

import msgspec
from msgspec import Struct

from mlxserve.protocol.capabilities import TaskName, UnsupportedInputs
from mlxserve.protocol.encoding import EncodeRequest, EncodeResult
from mlxserve.protocol.end_of_turn import TurnRequest, TurnVerdict
from mlxserve.protocol.errors import Fault, Wording
from mlxserve.protocol.events import Event
from mlxserve.protocol.notices import Notice
from mlxserve.protocol.parts import VisionSpec
from mlxserve.protocol.request import Request, Sampling
from mlxserve.protocol.synthesis import AudioChunk, SynthesisRequest
from mlxserve.protocol.transcription import SpeechEvent, TranscriptionOptions
from mlxserve.protocol.tuning import Tuning
from mlxserve.settings.declared import Settings

HEADER_BYTES = 4
# The channel for messages about the whole worker. A failure on it says why the worker is exiting.
NO_CHANNEL = -1


class Open(Struct, tag=True):
    """Check a checkpoint and read its tokenizer, but not its weights."""

    path: str
    settings: Settings
    task: TaskName = "chat"
    # What `mlxserve tune` has found for it on this machine.
    tuning: Tuning | None = None


class Opened(Struct, tag=True):
    """Answers Open with what is known of a model before its weights are loaded."""

    weight_bytes: int
    context_length: int | None
    chat_template: str | None
    sampling: Sampling
    unsupported_inputs: UnsupportedInputs = {}
    vision_spec: VisionSpec = VisionSpec()
    takes_token_ids: bool = True
    markers: dict[str, str] = {}
    end_token: int | None = None
    # Metal's recommended working set, in bytes.
    working_set: int | None = None


class Load(Struct, tag=True):
    """Bring the weights into memory and start the engine."""


class Rank(Struct):
    """One process of a model that is sharded over several machines."""

    host: str
    pid: int
    weight_bytes: int


class Loaded(Struct, tag=True):
    """Answers Load."""

    device: str
    dtype: str
    # Why the model decodes one sequence at a time, if it does.
    unbatched_because: str | None
    # How it is sharded over machines, if it is.
    sharding: str | None = None
    ranks: list[Rank] = []
    on_gpu: bool = False
    # The engine's fast paths, each with None or the reason that it is not in use.
    fast_paths: dict[str, str | None] = {}
    # The drafter in use for speculative decoding.
    drafter: str | None = None
    # The optimizations in use, each with what it does.
    optimizations: dict[str, str] = {}


class SetCacheBudget(Struct, tag=True):
    """Set the memory that running sequences and the prefix cache may take from now on."""

    size: int


class Attach(Struct, tag=True):
    """Send the bytes of one image or recording.

    Each has its own message, since encoding them all at once would stall the front.
    """

    digest: bytes
    content: bytes


class Accepted(Struct, tag=True):
    """Answers a command that succeeded and has no result."""

    # What it asked for that the model will not get.
    notices: list[Notice] = []


class Prepare(Struct, tag=True):
    """Validate and tokenize a request, and hold it until Start or Cancel."""

    request: Request | EncodeRequest | SynthesisRequest | TurnRequest


class Prepared(Struct, tag=True):
    """Answers Prepare."""

    prompt_tokens: int
    notices: list[Notice] = []


class Start(Struct, tag=True):
    """Run the request that was prepared on this channel."""


class Cancel(Struct, tag=True):
    """Drop this channel's request, whether it has started or not."""


class CheckTranscription(Struct, tag=True):
    """Ask whether a speech model supports these options, before its weights are loaded."""

    options: TranscriptionOptions


class ConfigureTranscription(Struct, tag=True):
    """Begin a transcription on this channel, or change its options."""

    options: TranscriptionOptions


class AppendAudio(Struct, tag=True):
    """Add samples to the open item."""

    pcm: bytes


class PreviewAudio(Struct, tag=True):
    """Transcribe the open item as if it ended here, and answer with a Preview."""


class CommitAudio(Struct, tag=True):
    """End the open item, and transcribe the rest of it."""


class ClearAudio(Struct, tag=True):
    """Discard the open item."""


class Render(Struct, tag=True):
    """Apply the chat template to a request, without running it."""

    request: Request


class Tokenize(Struct, tag=True):
    """Turn text into token ids."""

    text: str
    add_special: bool


class Detokenize(Struct, tag=True):
    """Turn token ids into text."""

    tokens: list[int]


class TextResult(Struct, tag=True):
    """Answers Render and Detokenize."""

    text: str


class TokensResult(Struct, tag=True):
    """Answers Tokenize with the ids, and each token's bytes."""

    tokens: list[int]
    pieces: list[bytes]


class Failed(Struct, tag=True):
    """A ServeError, which ends its channel."""

    message: str
    fault: Fault
    field: str | None
    wording: Wording | None = None


# The engine seldom uses a poor drafter, so it has to be judged from only a few tokens.
_TRIAL_TOKENS = 50
_BROKEN_ACCEPTANCE = 0.05


class Stats(Struct, frozen=True):
    """The engine's load and memory use."""

    running: int = 0
    waiting: int = 0
    prefix_cache_bytes: int = 0
    peak_memory_bytes: int = 0
    sequence_bytes: int = 0
    generated_tokens: int = 0
    # The same, for each request that is in progress.
    tokens_by_channel: dict[int, int] = {}
    preemptions: int = 0
    # The drafter's own tokens. Those of prompt lookup and of grammars are not counted.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    # The bytes that the oldest sequence needs, the bytes that all need, and the oldest's arrival
    # time on the monotonic clock.
    need: tuple[int, int, float] = (0, 0, 0.0)
    # The bytes of each LoRA adapter that is loaded, by folder. They come out of the cache budget.
    adapters: dict[str, int] = {}

    @property
    def drafter_looks_broken(self) -> bool:
        """Whether so few drafts are accepted that the drafter is damaged, or another model's."""
        has_tried = self.drafted_tokens >= _TRIAL_TOKENS
        return has_tried and self.accepted_tokens < _BROKEN_ACCEPTANCE * self.drafted_tokens


SpeechCommand = ConfigureTranscription | AppendAudio | PreviewAudio | CommitAudio | ClearAudio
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
    | AudioChunk
    | TurnVerdict
)


class Report(Struct):
    """One frame from a worker."""

    answers: list[tuple[int, Answer]]
    # Only the engine sends these, so their arrival also shows that it is making progress.
    stats: Stats | None = None


_encode_into = msgspec.msgpack.Encoder().encode_into
decode_command = msgspec.msgpack.Decoder(tuple[int, Command]).decode
decode_report = msgspec.msgpack.Decoder(Report).decode


def frame(message: Any) -> bytearray:
    """Encode a message, with its length in front."""
    framed = bytearray(HEADER_BYTES)
    _encode_into(message, framed, HEADER_BYTES)
    framed[:HEADER_BYTES] = (len(framed) - HEADER_BYTES).to_bytes(HEADER_BYTES)
    return framed
