"""The handlers of /v1/responses."""

from starlette.types import ASGIApp

from mlxserve.api.answer import Json, answer
from mlxserve.api.http import HttpCall, json_response
from mlxserve.api.responses.bodies import ResponsesBody
from mlxserve.api.responses.replies import ResponseWriter
from mlxserve.api.responses.store import ResponseStore
from mlxserve.router.router import Router


async def create(router: Router, call: HttpCall) -> ASGIApp:
    body, store = call.decoded(ResponsesBody), _store(call)
    conversation = store.conversation(body)
    request = body.request(conversation)
    entry = await router.registry.find(body.model)

    def keep(response: Json) -> None:
        if body.store is not False:
            store.add(conversation, response)

    events = router.generation.generate(entry, request)
    return await answer(events, ResponseWriter(entry.id, body.echo(), keep), bool(body.stream))


async def input_tokens(router: Router, call: HttpCall) -> ASGIApp:
    body = call.decoded(ResponsesBody)
    request = body.request(_store(call).conversation(body))
    count = await router.generation.count_tokens(await router.registry.find(body.model), request)
    return json_response({"object": "response.input_tokens", "input_tokens": count})


async def retrieve(router: Router, call: HttpCall) -> ASGIApp:
    return json_response(_store(call).response(call.path_params["id"]))


async def delete(router: Router, call: HttpCall) -> ASGIApp:
    _store(call).delete(name := call.path_params["id"])
    return json_response({"id": name, "object": "response", "deleted": True})


def _store(call: HttpCall) -> ResponseStore:
    store: ResponseStore = call.app.state.responses
    return store
