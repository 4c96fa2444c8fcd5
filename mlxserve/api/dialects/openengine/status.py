"""Maps our faults to gRPC statuses, and to OpenEngine's error events."""

from grpc import StatusCode

from mlxserve.api.dialects.openengine import openengine_pb2 as pb
from mlxserve.protocol.errors import Fault, ServeError

_STATUS = {
    Fault.INVALID: StatusCode.INVALID_ARGUMENT,
    Fault.CONTEXT_EXCEEDED: StatusCode.INVALID_ARGUMENT,
    Fault.TOO_LARGE: StatusCode.INVALID_ARGUMENT,
    Fault.UNSUPPORTED: StatusCode.UNIMPLEMENTED,
    Fault.MODEL_NOT_FOUND: StatusCode.NOT_FOUND,
    Fault.NOT_FOUND: StatusCode.NOT_FOUND,
    Fault.FETCH_FAILED: StatusCode.FAILED_PRECONDITION,
    Fault.UNAUTHORIZED: StatusCode.UNAUTHENTICATED,
    Fault.BUSY: StatusCode.RESOURCE_EXHAUSTED,
    Fault.UNAVAILABLE: StatusCode.UNAVAILABLE,
}
_CODES = {
    Fault.INVALID: pb.ERROR_CODE_INVALID_ARGUMENT,
    Fault.UNSUPPORTED: pb.ERROR_CODE_UNSUPPORTED_FEATURE,
    Fault.TOO_SLOW: pb.ERROR_CODE_OVERLOADED,
    Fault.UNAVAILABLE: pb.ERROR_CODE_OVERLOADED,
}


class StatusError(ServeError):
    """An error with a gRPC status that no `Fault` maps to."""

    def __init__(self, status: StatusCode, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: ServeError) -> StatusCode:
    if isinstance(error, StatusError):
        return error.status
    return _STATUS.get(error.fault, StatusCode.INTERNAL)


def engine_error(error: ServeError) -> pb.EngineError:
    code = _CODES.get(error.fault, pb.ERROR_CODE_INTERNAL)
    retryable = code in (pb.ERROR_CODE_OVERLOADED, pb.ERROR_CODE_INTERNAL)
    return pb.EngineError(code=code, message=error.message, retryable=retryable)


def no_adapters() -> StatusError:
    message = "adapters are not loaded over gRPC: serve one with --adapter, and name it as `model`"
    return StatusError(StatusCode.FAILED_PRECONDITION, message)
