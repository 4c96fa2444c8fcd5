"""The table of workloads. Each step of one is a function that takes a `Trial`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from mlxserve.bench.trial import Trial
from mlxserve.bench.workloads import (
    adapters,
    agents,
    coding,
    concurrent,
    contexts,
    drafts,
    embeddings,
    front,
    perplexity,
    prefill,
    starts,
    streams,
    synthesis,
    talk,
    transcription,
    video,
)
from mlxserve.protocol.capabilities import TaskName

Step = Callable[[Trial], Awaitable[None]]


@dataclass(frozen=True)
class Workload:
    """A measurement, as steps at which rival servers take turns."""

    steps: list[Step]
    # The kind of model that it needs.
    task: TaskName = "chat"
    # Whether each step runs once for each of --streams.
    by_streams: bool = False
    # Whether its replies are much alike in every run, and could be drafted from an earlier one's.
    is_repetitive: bool = False
    # Whether it controls or watches the server's processes, and so takes no --url.
    needs_own_server: bool = False
    # Whether --peers and --against can run it too.
    can_race: bool = True
    # Whether the server must offer all the models on disk, and not only the one that is named.
    needs_catalog: bool = False


WORKLOADS = {
    "prompt": Workload([prefill.long_prompt]),
    "streams": Workload([streams.greedy], by_streams=True, is_repetitive=True),
    "copy": Workload([drafts.copy], is_repetitive=True),
    "reply": Workload([prefill.whole_reply], is_repetitive=True),
    "pause": Workload([prefill.pause]),
    "one-copies": Workload([drafts.one_copies], is_repetitive=True),
    "repeat": Workload([drafts.repeat], is_repetitive=True),
    "coding": Workload([coding.twenty_requests], is_repetitive=True),
    "prose": Workload([drafts.prose, drafts.sampled_prose], by_streams=True, is_repetitive=True),
    "schema": Workload([drafts.schema], is_repetitive=True),
    "sampled": Workload([streams.one_sampled, streams.many_with_top_p]),
    "start": Workload([starts.restart, starts.unloaded], needs_own_server=True),
    "grammar": Workload([streams.grammar], is_repetitive=True),
    "grpc": Workload([streams.grpc], by_streams=True, needs_own_server=True, can_race=False),
    "unequal": Workload([contexts.unequal]),
    "long": Workload([contexts.long]),
    "burst": Workload([concurrent.burst], is_repetitive=True),
    "turns": Workload([concurrent.turns]),
    "pictures": Workload([prefill.pictures]),
    "video": Workload([video.long_clips], needs_own_server=True, can_race=False),
    "agents": Workload([agents.cache_hits]),
    "adapters": Workload([adapters.across_adapters], can_race=False),
    "perplexity": Workload([perplexity.perplexity]),
    "front": Workload([front.responsiveness], can_race=False),
    "endurance": Workload([front.endurance], needs_own_server=True, can_race=False),
    "talk": Workload([talk.first_sound], can_race=False, needs_catalog=True),
    "embed": Workload([embeddings.sentences], task="embedding", can_race=False),
    "transcribe": Workload([transcription.long_recording], task="speech", can_race=False),
    "transcribe-short": Workload([transcription.short_recordings], task="speech", can_race=False),
    "speak": Workload([synthesis.ten_sentences], task="tts", can_race=False),
    "speak-library": Workload(
        [synthesis.in_the_library], task="tts", needs_own_server=True, can_race=False
    ),
}

# What runs if the user names none, for each kind of model.
DEFAULT_WORKLOADS: dict[TaskName, str] = {
    "chat": "prompt,streams,copy,pause",
    "embedding": "embed",
    "speech": "transcribe",
    "tts": "speak",
}
