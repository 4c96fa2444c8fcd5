"""The gRPC server: the table of methods, and what is done around each call."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from mlxserve.api.dialects.openengine import openengine_pb2 as pb
from mlxserve.api.dialects.openengine.discovery import DiscoveryService
from mlxserve.api.dialects.openengine.inference import Context, InferenceService
from mlxserve.api.dialects.openengine.status import no_adapters, status_of
from mlxserve.api.dialects.options import unsupported
from mlxserve.api.server.client import identify, identify_person
from mlxserve.api.server.key import authenticate, until_revoked
from mlxserve.api.server.ports import is_taken
from mlxserve.api.server.traffic import RequestLog, Traffic
from mlxserve.protocol.client import CLIENT, PERSON
from mlxserve.protocol.errors import Fault, ServeError, drop_tracebacks
from mlxserve.router.router import Router
from mlxserve.settings.keys import Key
from mlxserve.system.fault_log import reported

Method = Callable[[Any, Context], Awaitable[Any]]

_MESSAGE_BYTES = 64 * 2**20
_OPTIONS = [
    ("grpc.max_receive_message_length", _MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MESSAGE_BYTES),
    # Otherwise two servers would silently share a port.
    ("grpc.so_reuseport", 0),
    # Keepalives detect a client whose machine has gone, and let a fleet's router ping us.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]
# By whether the client streams, and whether the server does.
_HANDLER_MAKERS: dict[tuple[bool, bool], Any] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
# A status travels in a header, and clients refuse large ones.
_LONGEST_DETAILS = 600
_WATCH_SECONDS = 0.5
_GRACE_SECONDS = 2.0


@contextlib.asynccontextmanager
async def serving(router: Router, traffic: Traffic, host: str, port: int) -> AsyncIterator[str]:
    """Serve gRPC for the length of the block, and yield the address."""
    if is_taken(host, port):
        raise ServeError(f"cannot listen on --grpc-port {port}: it is in use")
    server = grpc.aio.server(options=_OPTIONS)
    server.add_generic_rpc_handlers(_Services(router, traffic).handlers())
    host = f"[{host}]" if ":" in host else host
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise ServeError(f"cannot listen on --grpc-port {port}: is it in use?") from None
    await server.start()
    try:
        yield f"{host}:{port}"
    finally:
        await server.stop(_GRACE_SECONDS)


class _Services:
    """The OpenEngine, health and reflection services."""

    def __init__(self, router: Router, traffic: Traffic) -> None:
        self._router = router
        inference = InferenceService(router, traffic)
        self._discovery = DiscoveryService(router, traffic)
        self._services: list[Any] = [
            *pb.DESCRIPTOR.services_by_name.values(),
            *health_pb2.DESCRIPTOR.services_by_name.values(),
            *reflection_pb2.DESCRIPTOR.services_by_name.values(),
        ]
        self._service_names = [service.full_name for service in self._services]
        self._reflection: Any = reflection.aio.ReflectionServicer(self._service_names)
        self._methods: dict[str, Method] = {
            "Generate": inference.generate,
            "Abort": inference.abort,
            "GetServerInfo": self._discovery.server_info,
            "GetModelInfo": self._discovery.model_info,
            "GetLoad": self._discovery.load,
            "Health": self._discovery.health,
            "LoadLora": _no_adapters,
            "UnloadLora": _no_adapters,
            "ListLoras": _no_adapters,
            "GetKvEventSources": _no_event_sources,
            "SubscribeKvEvents": _no_events,
            "Check": self._check,
            "Watch": self._watch,
            "ServerReflectionInfo": self._reflect,
        }

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        return [self._handler(service) for service in self._services]

    def _handler(self, service: ServiceDescriptor) -> grpc.GenericRpcHandler:
        handlers: dict[str, Any] = {}
        for rpc in service.methods:
            if rpc.name not in self._methods:
                continue
            method, request = self._methods[rpc.name], GetMessageClass(rpc.input_type)
            make = _HANDLER_MAKERS[rpc.client_streaming, rpc.server_streaming]
            path = f"/{service.full_name}/{rpc.name}"
            handlers[rpc.name] = make(
                self._guarded(method, path, is_public=service.name == "Health"),
                _parser(request),
                GetMessageClass(rpc.output_type).SerializeToString,
            )
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def _guarded(self, method: Method, path: str, is_public: bool) -> Method:
        """Wrap a method with the key check, the mapping of errors to statuses, and the log."""

        async def call(body: Any, context: Context) -> Any:
            headers = _headers(context)
            given_id = dict(headers).get("x-request-id", "")
            line = RequestLog(self._router, path, _peer(context), given_id)
            status = grpc.StatusCode.CANCELLED
            try:
                context.set_trailing_metadata(tuple(line.ids()))
                key = None if is_public else self._admit(context, headers)
                if isinstance(body, DecodeError):
                    raise ServeError(f"the message cannot be read ({body})")
                async with until_revoked(self._router.config, key):
                    response = await method(body, context)
                status = grpc.StatusCode.OK
                return response
            except Exception as error:
                if context.done() or isinstance(error, grpc.aio.InternalError):
                    return None  # The client has gone.
                failure = reported(error, path)
                drop_tracebacks(error)
                # gRPC keeps the error that `abort` raises, and with it this frame.
                del body
                status = status_of(failure)
                await context.abort(status, failure.message[:_LONGEST_DETAILS])
            finally:
                routine = status is grpc.StatusCode.OK and not path.endswith(("Generate", "Abort"))
                line.write(status.name, "gRPC", path, routine)

        return call

    def _admit(self, context: Context, headers: list[tuple[str, str]]) -> Key | None:
        """Check a call's key, and identify its client. Returns the key, if it is a named one."""
        key = authenticate(self._router.config, dict(headers)).key
        if key:
            PERSON.set(key.name)
            CLIENT.set(identify_person(key.name))
            return key
        CLIENT.set(identify(self._router.settings, _peer(context), headers))
        return None

    def _health_status(self, service: str) -> health_pb2.HealthCheckResponse:
        reply = health_pb2.HealthCheckResponse
        if service not in ("", "inference", "liveness", *self._service_names):
            return reply(status=reply.SERVICE_UNKNOWN)
        serving = service == "liveness" or self._discovery.serving
        return reply(status=reply.SERVING if serving else reply.NOT_SERVING)

    async def _check(self, body: Any, context: Context) -> health_pb2.HealthCheckResponse:
        state = self._health_status(body.service)
        if state.status == state.SERVICE_UNKNOWN:
            raise ServeError("the services are `inference` and `liveness`", Fault.NOT_FOUND)
        return state

    async def _watch(self, body: Any, context: Context) -> None:
        last = None
        while True:
            state = self._health_status(body.service)
            if state != last:
                await context.write(state)
                last = state
            await asyncio.sleep(_WATCH_SECONDS)

    async def _reflect(self, bodies: Any, context: Context) -> None:
        async for response in self._reflection.ServerReflectionInfo(bodies, context):
            await context.write(response)


def _headers(context: Context) -> list[tuple[str, str]]:
    metadata = context.invocation_metadata() or ()
    return [(name, value) for name, value in metadata if isinstance(value, str)]


def _peer(context: Context) -> str:
    """The caller's address and port, from ipv4:192.0.2.7:50000 or ipv6:%5B::1%5D:50000."""
    return unquote(context.peer().partition(":")[2])


def _parser(message: Any) -> Callable[[bytes], Any]:
    """Return a deserializer that returns its error. A raised one would arrive as UNKNOWN."""

    def parse(content: bytes) -> Any:
        try:
            return message.FromString(content)
        except DecodeError as error:
            return error

    return parse


async def _no_adapters(body: Any, context: Context) -> NoReturn:
    raise no_adapters()


async def _no_event_sources(body: Any, context: Context) -> pb.GetKvEventSourcesResponse:
    return pb.GetKvEventSourcesResponse()


async def _no_events(body: Any, context: Context) -> NoReturn:
    raise unsupported("SubscribeKvEvents", ": this engine publishes no KV events")
