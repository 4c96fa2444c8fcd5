"""Who may manage the server: its owner, and in part, with --allow-management, unnamed clients."""

from starlette.responses import Response

from mlxserve.api.server.access import is_owner
from mlxserve.api.server.handlers import Guard
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.protocol.client import PERSON
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.router.router import Router

UNLOCK = "send the owner's token (`mlxserve open --token`) as the key"


async def access(router: Router, call: HttpCall) -> Response:
    """Say what this client may do."""
    return json_response(
        {
            "owner": is_owner(call.scope),
            "manages_models": manages_models(router, call) and not router.only,
            "unloads_models": unloads_models(call),
            "single_model": bool(router.only),
        }
    )


def manages_models(router: Router, call: HttpCall) -> bool:
    if is_owner(call.scope):
        return True
    return router.settings.allow_management and PERSON.get() is None


def managers_only(refusal: str, fault: Fault = Fault.FORBIDDEN) -> Guard:
    """Make a guard that admits only managers. Others get `refusal`, and how to become one."""

    def guard(router: Router, call: HttpCall) -> None:
        if not manages_models(router, call):
            raise ServeError(f"{refusal} {how_to_manage()}", fault)

    return guard


def how_to_manage() -> str:
    """What would let this client manage models."""
    if PERSON.get() is None:
        return f"{UNLOCK}, or set --allow-management"
    return UNLOCK


def unloads_models(call: HttpCall) -> bool:
    """Whether this client may unload a model, or say when it unloads. Others may be using it."""
    return PERSON.get() is None or is_owner(call.scope)


def require_unloader(router: Router, call: HttpCall) -> None:
    if not unloads_models(call):
        raise ServeError(f"a person's key may not unload a model: {UNLOCK}", Fault.FORBIDDEN)


def require_manager(router: Router, call: HttpCall) -> None:
    """Raise unless this client may pull and delete models, on a server that could serve them."""
    managers_only("only the owner may pull or delete models:")(router, call)
    if router.only:
        message = f"this server has only {router.only.id}: to manage models, start it without -m"
        raise ServeError(message, Fault.UNSUPPORTED)


def require_owner(router: Router, call: HttpCall) -> None:
    if not is_owner(call.scope):
        raise ServeError(f"only the owner may see or change settings: {UNLOCK}", Fault.FORBIDDEN)
