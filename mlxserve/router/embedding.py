"""Runs embedding and reranking requests on a model's worker."""

from mlxserve.core import wire
from mlxserve.core.config import Config
from mlxserve.core.encoding import EncodeRequest, EncodeResult
from mlxserve.hub.entry import Entry
from mlxserve.router.gate import check_encoding
from mlxserve.router.metrics import Metrics, note
from mlxserve.router.retry import retried
from mlxserve.router.workers import WorkerClient


class EmbeddingClient:
    """The front's side of the embedding task."""

    def __init__(self, config: Config, workers: WorkerClient, metrics: Metrics) -> None:
        self._config = config
        self._workers = workers
        self._metrics = metrics

    async def encode(self, entry: Entry, request: EncodeRequest) -> EncodeResult:
        """Embed or score the inputs. They are tokenized first, so bad ones evict nothing."""

        async def attempt() -> EncodeResult:
            async with self._workers.connect(entry) as (resident, channel):
                await channel.ask(wire.Prepare(request), wire.Prepared)
                await self._workers.ensure_loaded(resident)
                return await channel.ask(wire.Start(), EncodeResult)

        check_encoding(entry, request, self._config.settings())
        note(entry.id)
        with self._workers.expect_load(entry):
            encoded = await retried(attempt)
        self._workers.record_success(entry)
        self._metrics.record_encoding(entry.id, encoded.tokens)
        return encoded
