"""The commands that rank 0 sends to a follower, and the few replies that it gets."""

import msgspec
from msgspec import Struct

from mlxserve.engine.distributed.split import Mode
from mlxserve.engine.model_io import PassInput
from mlxserve.engine.traits import Traits
from mlxserve.settings.declared import Settings

# A follower's first line. A login script may print anything before it.
GREETING = b"mlxserve follower\n"
HEARTBEAT_SECONDS = 0.5


class Introduce(Struct, tag=True):
    """Say which code and weights you have, and choose ports at these addresses."""

    folder: str
    ips: list[str]


class Introduced(Struct, tag=True):
    versions: str
    fingerprint: str
    addresses: list[str]


class Join(Struct, tag=True):
    """Meet the other ranks, and load your shard."""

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
    """The traits of the whole model. In a pipeline, each rank knows only its own layers'."""

    traits: Traits


class RankHeartbeat(Struct, tag=True):
    memory: int


class RankFailed(Struct, tag=True):
    cause: str


# Each of the following repeats the method of that name, of the runner or its caches.


class Execute(Struct, tag=True):
    """This one stands for `launch` too."""

    inputs: PassInput
    tokens: list[int]


class Publish(Struct, tag=True):
    id: int
    end: int
    keys: list[int]


class Accept(Struct, tag=True):
    id: int
    kept: list[int]


class Allocate(Struct, tag=True):
    id: int
    cached: list[int]


class Release(Struct, tag=True):
    id: int
    keys: list[int]


class Discard(Struct, tag=True):
    id: int


class Arrange(Struct, tag=True):
    groups: list[list[int]]


class Touch(Struct, tag=True):
    keys: list[int]


class Evict(Struct, tag=True):
    count: int


Call = Execute | Publish | Accept | Allocate | Release | Discard | Arrange | Touch | Evict
Command = Introduce | Join | Begin | Call
Reply = Introduced | Joined | RankHeartbeat | RankFailed

decode_command = msgspec.msgpack.Decoder(Command).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode
