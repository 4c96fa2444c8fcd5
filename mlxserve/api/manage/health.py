"""/health and /metrics."""

import contextlib
import math
import struct
from collections.abc import AsyncGenerator, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import Response

from mlxserve.api.dialects.options import ModelQuery
from mlxserve.api.server.access import is_owner
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.api.server.traffic import Traffic
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.client import PERSON
from mlxserve.protocol.encoding import EncodeRequest
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.request import Request, TextPrompt
from mlxserve.protocol.synthesis import SynthesisRequest
from mlxserve.protocol.transcription import RATE, TranscriptionOptions
from mlxserve.router.residency.residency import SHUTTING_DOWN
from mlxserve.router.router import Router
from mlxserve.router.tasks.end_of_turn import judge_turn

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class HealthQuery(ModelQuery):
    """The query of GET /health."""

    probe: str = "0"


async def health(router: Router, call: HttpCall, query: HealthQuery) -> Response:
    """Check the server's health. With `probe=1` it also runs the models."""
    if problem := unhealthy_reason(router, call.app.state.traffic):
        raise ServeError(problem, Fault.UNAVAILABLE)
    probed: list[Entry] = []
    if query.probe.lower() not in ("0", "false"):
        probed = await models_to_check(router, query.model)
    for entry in probed:
        await probe(router, entry)
    names = [entry.id for entry in probed]
    return json_response(
        {"status": "ok", "inference": "tested" if names else "not tested", "probed": names}
    )


def unhealthy_reason(router: Router, traffic: Traffic) -> str | None:
    """Say why the server is unhealthy, or return None."""
    if router.only and (failure := router.status.of(router.only).failure):
        return failure
    if traffic.draining:
        return SHUTTING_DOWN
    if stopped := router.loops.stopped:
        return f"a background task has stopped ({stopped[0]}): restart the server"
    for resident in router.residency.residents:
        if resident.worker.stall_reason:
            return f"{resident.entry.id} has made no progress, and is being ended"
    return None


async def models_to_check(router: Router, name: str | None, exact: bool = False) -> list[Entry]:
    """Return the model that is named, or the only one, or else all that are loaded."""
    if name or router.only:
        return [await router.registry.find(name, exact)]
    return [resident.entry for resident in router.residency.loaded()]


async def probe(router: Router, entry: Entry) -> None:
    """Run the smallest request that exercises the model itself, and raise if it fails."""
    try:
        if entry.task in ("speech", "diarization"):
            tone = [round(3000 * math.sin(sample / 10)) for sample in range(RATE // 4)]
            options = TranscriptionOptions(is_probe=True)
            async with router.speech.listen(entry, options, entry.task) as listener:
                await _exhaust(listener.transcribe(struct.pack(f"<{len(tone)}h", *tone)))
        elif entry.task == "turn":
            await judge_turn(router.workers, entry, bytes(RATE))
        elif entry.task == "tts":
            await _exhaust(router.synthesis.speak(entry, SynthesisRequest(text="Hi.")))
        elif entry.task == "chat":
            await _exhaust(
                router.generation.generate(entry, Request(prompts=[TextPrompt("Hi")], max_tokens=1))
            )
        else:
            await router.embedding.encode(entry, EncodeRequest(inputs=["Hi"], query="Hi"))
    except ServeError as error:
        raise ServeError(f"the probe of {entry.id} failed: {error}", Fault.UNAVAILABLE) from None


async def _exhaust(events: AsyncGenerator[object, None]) -> None:
    async with contextlib.aclosing(events):
        async for _ in events:
            pass


async def metrics(router: Router, call: HttpCall) -> Response:
    """Get the metrics, in Prometheus's text format. A named key gets only its own lines."""
    person = PERSON.get()
    if person and not is_owner(call.scope):
        # Even the totals would show what the others use.
        return Response(router.metrics.by_key.text_for(person), media_type=_METRICS_TYPE)
    gauges = CollectorRegistry()
    gauges.register(_GaugeCollector(router, call.app.state.traffic))
    text = generate_latest(router.metrics.registry) + generate_latest(gauges)
    return Response(text, media_type=_METRICS_TYPE)


class _GaugeCollector(Collector):
    """Reads the gauges at the moment of a scrape."""

    def __init__(self, router: Router, traffic: Traffic) -> None:
        self._router = router
        self._traffic = traffic

    def collect(self) -> Iterator[GaugeMetricFamily]:
        router, budget = self._router, self._router.media.budget
        for name, help_text, value in (
            ("requests_in_progress", "Requests being answered", self._traffic.requests),
            ("sockets", "Open WebSockets", self._traffic.sockets),
            (
                "leases",
                "Holds on workers",
                sum(resident.leases for resident in router.residency.residents),
            ),
            (
                "waiting_for_room",
                "Requests whose model cannot be loaded yet",
                len(router.residency.queue),
            ),
            ("memory_limit_bytes", "For weights, caches and media", router.residency.memory_limit),
            ("media_reserved_bytes", "Reserved for decoding media", budget.reserved),
            ("media_cache_bytes", "Decoded media kept for later questions", budget.cache.size),
        ):
            yield GaugeMetricFamily(f"mlxserve_{name}", help_text, value)

        sequences = GaugeMetricFamily("mlxserve_sequences", "The queue", labels=["model", "state"])
        memory = GaugeMetricFamily("mlxserve_memory_bytes", "In use", labels=["model", "kind"])
        for resident in router.residency.loaded():
            name, stats = resident.entry.id, resident.worker.stats
            sequences.add_metric([name, "running"], stats.running)
            sequences.add_metric([name, "waiting"], stats.waiting)
            memory.add_metric([name, "weights"], resident.opened.result().weight_bytes)
            memory.add_metric([name, "sequences"], stats.sequence_bytes)
            memory.add_metric([name, "prefix_cache"], stats.prefix_cache_bytes)
            memory.add_metric([name, "adapters"], sum(stats.adapters.values()))
        yield from (sequences, memory)
