"""Prometheus metrics, and the figures that go into each request's log line."""

import contextlib
import time
from collections.abc import AsyncGenerator
from contextvars import ContextVar

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from mlxserve.protocol.events import Done, Event, Finished, Output
from mlxserve.router.key_metrics import KeyMetrics
from mlxserve.router.record import RequestRecord

# The access log sets a list here for each request, and prints what `note` has added to it.
NOTES: ContextVar[list[str] | None] = ContextVar("notes", default=None)

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_RATES = (1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


def note(text: str) -> None:
    """Add a remark to the current request's log line, unless it is there already."""
    notes = NOTES.get()
    if notes is not None and text not in notes:
        notes.append(text)


class Metrics:
    """The server's counters and histograms."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.requests = self._counter("requests", "Requests answered", "route", "status")
        self.restarts = self._counter("worker_restarts", "Workers that died or stalled", "model")
        self.by_key = KeyMetrics(self.registry)
        self._tokens = {
            name: self._counter(name, help_text, "model")
            for name, help_text in {
                "prompt_tokens": "Tokens of prompts",
                "cached_tokens": "Tokens of prompts that came from a cache",
                "disk_cached_tokens": "Cached tokens that were read from the disk",
                "completion_tokens": "Tokens generated",
                "drafted_tokens": "Draft tokens proposed",
                "accepted_tokens": "Draft tokens accepted",
            }.items()
        }
        self._near_misses = self._counter(
            "near_misses", "Requests whose prompt nearly matched a cached one", "model"
        )
        self._first_token = self._histogram("time_to_first_token_seconds", _SECONDS)
        self._speed = self._histogram("tokens_per_second", _RATES)
        self._stages = Histogram(
            "mlxserve_stage_seconds",
            "Each request's seconds in each stage that it has been in",
            ["model", "stage"],
            registry=self.registry,
            buckets=_SECONDS,
        )

    async def record_generation(
        self, model: str, events: AsyncGenerator[Event, None]
    ) -> AsyncGenerator[Event, None]:
        """Pass a request's events through, recording its latency and its token counts."""
        began = time.perf_counter()
        has_output = False
        async with contextlib.aclosing(events):
            async for event in events:
                if not has_output and isinstance(event, Output | Finished):
                    has_output = True
                    self._first_token.labels(model).observe(time.perf_counter() - began)
                if isinstance(event, Done):
                    self._record_done(model, event)
                yield event

    def record_stages(self, record: RequestRecord) -> None:
        for stage, seconds in record.seconds().items():
            self._stages.labels(record.model, stage).observe(seconds)

    def record_encoding(self, model: str, tokens: int) -> None:
        self._tokens["prompt_tokens"].labels(model).inc(tokens)
        self.by_key.count_tokens(tokens)
        note(f"{tokens} tokens in")

    def _record_done(self, model: str, done: Done) -> None:
        for name, counter in self._tokens.items():
            counter.labels(model).inc(getattr(done, name))
        self.by_key.count_tokens(done.prompt_tokens, done.cached_tokens, done.completion_tokens)
        speed = done.completion_tokens / max(done.completion_seconds, 1e-9)
        self._speed.labels(model).observe(speed)
        note(f"{done.prompt_tokens} tokens in ({done.cache_use})")
        if done.near_miss:
            self._near_misses.labels(model).inc()
            note(str(done.near_miss))
        note(f"{done.completion_tokens} out at {speed:.1f}/s")

    def _counter(self, name: str, help_text: str, *labels: str) -> Counter:
        return Counter(f"mlxserve_{name}", help_text, labels, registry=self.registry)

    def _histogram(self, name: str, buckets: tuple[float, ...]) -> Histogram:
        help_text = f"Each request's {name.replace('_', ' ')}"
        return Histogram(
            f"mlxserve_{name}", help_text, ["model"], registry=self.registry, buckets=buckets
        )
