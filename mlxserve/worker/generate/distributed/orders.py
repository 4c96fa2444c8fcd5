"""What rank 0 tells a follower, and the little that it hears back."""

import msgspec
from msgspec import Struct

from mlxserve.core.settings import Settings
from mlxserve.worker.generate.distributed.split import Mode
from mlxserve.worker.generate.probe import Traits

# A follower's first line. A login script may print anything before it.
GREETING = b"mlxserve follower\n"
BEAT_SECONDS = 0.5

Tokens = list[list[int]]


class Introduce(Struct, tag=True):
    folder: str
    ips: list[str]


class Introduced(Struct, tag=True):
    versions: str
    fingerprint: str
    addresses: list[str]


class Join(Struct, tag=True):
    backend: str
    variables: dict[str, str]
    files: dict[str, str]
    mode: Mode
    float32: bool
    settings: Settings


class Joined(Struct, tag=True):
    pid: int
    weight_bytes: int
    traits: Traits


class Begin(Struct, tag=True):
    """With the traits of the whole model. In a pipeline, each rank knows only its own layers'."""

    traits: Traits


class Beat(Struct, tag=True):
    memory: int


class Failed(Struct, tag=True):
    cause: str


class _OnCache(Struct, tag=True):
    cache: int


class New(_OnCache):
    pass


class Drop(_OnCache):
    pass


class Forward(_OnCache):
    tokens: Tokens


class Fill(_OnCache):
    tokens: Tokens


class Reserve(_OnCache):
    count: int


class Mark(_OnCache):
    count: int


class Rewind(_OnCache):
    kept: list[int]
    tokens: Tokens


class Gather(_OnCache):
    seats: list[tuple[int, int]]


class Restore(_OnCache):
    keys: list[int]


class Keep(_OnCache):
    keys: list[int]
    row: int
    with_snapshot: bool


class Evict(Struct, tag=True):
    pass


Step = New | Drop | Forward | Fill | Reserve | Mark | Rewind | Gather | Restore | Keep | Evict
Order = Introduce | Join | Begin | Step
Word = Introduced | Joined | Beat | Failed

decode_order = msgspec.msgpack.Decoder(Order).decode
decode_word = msgspec.msgpack.Decoder(Word).decode
