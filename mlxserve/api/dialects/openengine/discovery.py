"""OpenEngine's discovery, load and health methods."""

import time
import uuid

from google.protobuf.struct_pb2 import Struct

from mlxserve import __version__
from mlxserve.api.dialects.openengine import openengine_pb2 as pb
from mlxserve.api.dialects.openengine.inference import Context
from mlxserve.api.dialects.options import MAX_TOP_LOGPROBS
from mlxserve.api.manage import health
from mlxserve.api.server.traffic import Traffic
from mlxserve.hub.catalog.entry import Entry
from mlxserve.protocol.capabilities import modalities
from mlxserve.protocol.errors import ServeError
from mlxserve.router.residency.resident import State
from mlxserve.router.router import Router
from mlxserve.router.tasks.gate import require

_SCHEMA_RELEASE = "768a93c7b44e40f28c692ad0b471a8f2"
_GUIDED_MODES = [
    pb.GUIDED_DECODING_MODE_JSON_SCHEMA,
    pb.GUIDED_DECODING_MODE_REGEX,
    pb.GUIDED_DECODING_MODE_EBNF_GRAMMAR,
    pb.GUIDED_DECODING_MODE_CHOICE,
    pb.GUIDED_DECODING_MODE_JSON_OBJECT,
]
_READY, _NOT_READY = pb.HEALTH_STATE_READY, pb.HEALTH_STATE_NOT_READY


class DiscoveryService:
    """Reports what this server and its models offer, how busy they are, and if they work."""

    def __init__(self, router: Router, traffic: Traffic) -> None:
        self._router = router
        self._traffic = traffic
        self._instance = uuid.uuid4().hex

    async def server_info(self, body: pb.GetServerInfoRequest, context: Context) -> pb.ServerInfo:
        router, entries = self._router, (await self._router.registry.rescan()).entries
        settings = router.only.settings(router.config) if router.only else router.settings
        return pb.ServerInfo(
            engine_name="mlxserve",
            engine_version=__version__,
            engine_role=pb.ENGINE_ROLE_AGGREGATED,
            instance_id=self._instance,
            supported_models=[entry.id for entry in entries if entry.task in ("chat", "speech")],
            parallelism=self._parallelism(),
            kv_connector=pb.KvConnectorInfo(
                enabled=False, supports_remote_prefill=False, supports_decode_pull=False
            ),
            schema_revision=1,
            minimum_client_revision=1,
            schema_release=_SCHEMA_RELEASE,
            capacity=pb.DeploymentCapacity(max_running_requests=settings.max_batch, max_loras=0),
        )

    def _parallelism(self) -> pb.ParallelismInfo:
        """Describe the sharding, which is known only for the one model of -m, once it is loaded."""
        info = pb.ParallelismInfo(data_parallel_size=1, data_parallel_rank=0)
        only = self._router.only
        if only is None:
            return info
        loaded = self._router.status.of(only).loaded
        if loaded:
            info.tensor_parallel_size = info.pipeline_parallel_size = 1
            if loaded.sharding == "tensor":
                info.tensor_parallel_size = len(loaded.ranks)
            elif loaded.sharding == "pipeline":
                info.pipeline_parallel_size = len(loaded.ranks)
        return info

    async def model_info(self, body: pb.GetModelInfoRequest, context: Context) -> pb.ModelInfo:
        entry = await self._router.registry.find(body.model, exact=True)
        chat = entry.task != "speech"
        if chat:
            require(entry, "chat")
        opened = await self._router.workers.describe(entry)
        media = [
            modality
            for modality in modalities(entry.task, opened.unsupported_inputs)
            if modality != "text"
        ]
        logprobs = pb.LogprobCapabilities(supported=chat, max_top_n=0)
        guided = pb.GuidedDecodingCapabilities(supported=chat)
        if chat:
            logprobs.candidate_selection_modes.append(pb.CANDIDATE_TOKEN_SELECTION_MODE_TOP_N)
            logprobs.max_top_n = MAX_TOP_LOGPROBS
            guided.modes.extend(_GUIDED_MODES)
        return pb.ModelInfo(
            model_id=entry.id,
            served_model_name=entry.id,
            served_model_aliases=entry.aliases,
            max_context_length=opened.context_length or entry.checkpoint.context_length,
            supports_text_input=True,
            supports_token_ids_input=opened.takes_token_ids,
            generation=pb.GenerationCapabilities(
                prompt_logprobs=logprobs,
                output_logprobs=logprobs,
                guided_decoding=guided,
                max_num_sequences=self._router.settings.max_choices if chat else 1,
                supports_priority=chat,
                supports_stop_in_output=True,
                supports_cache_salt=True,
                supports_prefix_cache_bypass=True,
            ),
            supports_lora=False,
            supports_multimodal=bool(media),
            # Dynamo sends only the media that is listed under this very key.
            extra=_struct(trtllm_supported_modalities=media, placeholders=opened.markers),
        )

    async def load(self, body: pb.GetLoadRequest, context: Context) -> pb.LoadInfo:
        stats = [resident.worker.stats for resident in self._router.residency.residents]
        running = sum(worker.running for worker in stats)
        queued = sum(worker.waiting for worker in stats) + len(self._router.residency.queue)
        rank = pb.RankLoadInfo(
            data_parallel_rank=0, running_requests=running, queued_requests=queued
        )
        return pb.LoadInfo(
            instance_id=self._instance,
            timestamp_unix_nanos=time.time_ns(),
            running_requests=running,
            queued_requests=queued,
            active_kv_sessions=0,
            ranks=[rank] if body.include_per_rank else [],
            attributes=_struct(
                sequence_bytes=sum(worker.sequence_bytes for worker in stats),
                prefix_cache_bytes=sum(worker.prefix_cache_bytes for worker in stats),
                media_reserved_bytes=self._router.media.budget.reserved,
                memory_limit_bytes=self._router.residency.memory_limit,
            ),
        )

    async def health(self, body: pb.HealthRequest, context: Context) -> pb.HealthResponse:
        router = self._router
        entries = await health.models_to_check(router, body.model, exact=True)
        probes = [await self._probe(entry) for entry in entries if body.include_inference_probe]
        if body.include_inference_probe and not entries:
            message = "no model is loaded: name one"
            probes = [_check("inference_probe", pb.HEALTH_STATE_DEGRADED, message)]
        problem = health.unhealthy_reason(router, self._traffic)
        aggregated = body.role in (pb.ENGINE_ROLE_UNSPECIFIED, pb.ENGINE_ROLE_AGGREGATED)
        checks = [
            _check("grpc", _READY),
            _check("scheduler", _NOT_READY if problem else _READY, problem),
            *map(self._model_check, entries),
            _check("role", _READY if aggregated else _NOT_READY, "aggregated"),
            *probes,
        ]
        worst_first = (_NOT_READY, pb.HEALTH_STATE_STARTING, pb.HEALTH_STATE_DEGRADED, _READY)
        state = min((check.state for check in checks), key=worst_first.index)
        return pb.HealthResponse(state=state, checks=checks)

    @property
    def serving(self) -> bool:
        """Whether the standard gRPC health service should say SERVING."""
        only = self._router.only
        starting = only and self._model_check(only).state != _READY
        return not starting and not health.unhealthy_reason(self._router, self._traffic)

    def _model_check(self, entry: Entry) -> pb.HealthCheck:
        """Check one model. One that is unloaded counts as ready, since a request would load it."""
        status = self._router.status.of(entry)
        if status.failure:
            return _check("model", _NOT_READY, status.failure)
        # With -m it is opened at the start, and its load follows at once.
        opening = self._router.is_only(entry) and self._router.residency.residents
        starting = status.state is State.LOADING or (status.state is State.UNLOADED and opening)
        state = pb.HEALTH_STATE_STARTING if starting else _READY
        return _check("model", state, f"{entry.id}: {status.state}")

    async def _probe(self, entry: Entry) -> pb.HealthCheck:
        try:
            with self._traffic.request():
                await health.probe(self._router, entry)
        except ServeError as error:
            return _check("inference_probe", _NOT_READY, error.message)
        return _check("inference_probe", _READY, entry.id)


def _check(name: str, state: pb.HealthState, message: str | None = None) -> pb.HealthCheck:
    return pb.HealthCheck(name=name, state=state, message=message)


def _struct(**values: object) -> Struct:
    struct = Struct()
    struct.update(values)  # type: ignore[arg-type]
    return struct
