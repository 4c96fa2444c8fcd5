"""Runs embedding and reranking requests on a model's worker."""

from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol import wire
from mlxserve.protocol.encoding import EncodeRequest, EncodeResult
from mlxserve.protocol.notices import notify
from mlxserve.protocol.stages import Stage
from mlxserve.router.metrics import Metrics
from mlxserve.router.process.retry import retried
from mlxserve.router.record import current_record
from mlxserve.router.tasks.gate import check_encoding
from mlxserve.router.tasks.workers import WorkerClient
from mlxserve.settings.sources import Config


class EmbeddingClient:
    """The front's side of the embedding task."""

    def __init__(self, config: Config, workers: WorkerClient, metrics: Metrics) -> None:
        self._config = config
        self._workers = workers
        self._metrics = metrics

    async def encode(self, entry: Entry, request: EncodeRequest) -> EncodeResult:
        """Embed or score the inputs. They are tokenized first, so bad ones evict nothing."""

        async def attempt() -> EncodeResult:
            record.restart()
            async with self._workers.connect(entry) as (resident, channel):
                prepared = await channel.ask(wire.Prepare(request), wire.Prepared)
                record.prompt_tokens = prepared.prompt_tokens
                await self._workers.ensure_loaded(resident)
                record.enter(Stage.PREFILL)
                return await channel.ask(wire.Start(), EncodeResult)

        check_encoding(entry, request, self._config.settings())
        record = current_record()
        record.serve(entry.id)
        with self._workers.expect_load(entry):
            encoded = await retried(attempt)
        self._workers.record_success(entry)
        self._metrics.record_encoding(entry.id, encoded.tokens)
        if encoded.num_truncated:
            what = f"the end of {encoded.num_truncated} of the texts"
            notify(f"left out {what}: they have more tokens than the limit", request.where)
        return encoded
