"""Prometheus counters of each person's requests and tokens."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Metric, generate_latest
from prometheus_client.registry import Collector

from mlxserve.protocol.client import PERSON

_TOKENS = {
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that came from a cache",
    "completion_tokens": "Tokens generated",
}


class KeyMetrics:
    """Counts by the name of the current request's key. Only the settings file can add a name."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._requests = Counter(
            "mlxserve_key_requests", "Requests answered", ["key", "status"], registry=registry
        )
        self._tokens = {
            name: Counter(f"mlxserve_key_{name}", help_text, ["key"], registry=registry)
            for name, help_text in _TOKENS.items()
        }

    def count_request(self, status: int | str) -> None:
        if person := PERSON.get():
            self._requests.labels(person, status).inc()

    def count_tokens(self, prompt: int, cached: int = 0, completion: int = 0) -> None:
        if person := PERSON.get():
            self._tokens["prompt_tokens"].labels(person).inc(prompt)
            self._tokens["cached_tokens"].labels(person).inc(cached)
            self._tokens["completion_tokens"].labels(person).inc(completion)

    def text_for(self, person: str) -> bytes:
        """One person's own lines, in Prometheus's text format."""
        return generate_latest(_OwnLines([self._requests, *self._tokens.values()], person))


class _OwnLines(Collector):
    def __init__(self, counters: list[Counter], person: str) -> None:
        self._counters = counters
        self._person = person

    def collect(self) -> Iterator[Metric]:
        for counter in self._counters:
            for metric in counter.collect():
                metric.samples = [s for s in metric.samples if s.labels["key"] == self._person]
                yield metric
