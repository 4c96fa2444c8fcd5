"""The HTTP client with which `ps` and `stop` reach a running server."""

import contextlib
from typing import Any

import httpx

from mlxserve.cli.address import reachable_url
from mlxserve.protocol.errors import ServeError, describe
from mlxserve.settings.declared import Settings

_TIMEOUT_SECONDS = 30


class ServerClient:
    """Calls the server at --host and --port, and turns each failure into advice."""

    def __init__(self, settings: Settings) -> None:
        self._url = reachable_url(settings.host, settings.port)
        self._key = settings.api_key

    def models(self) -> list[dict[str, Any]]:
        models = self._call("GET", "/models", None, _TIMEOUT_SECONDS).get("data")
        if not isinstance(models, list) or not all(map(_is_ours, models)):
            raise self._not_ours_error()
        return models

    def require_ours(self) -> None:
        """Raise unless mlxserve is what answers. Its page is public, so this needs no key."""
        with contextlib.suppress(httpx.HTTPError, httpx.InvalidURL):
            if "<title>mlxserve</title>" not in httpx.get(self._url, trust_env=False).text:
                raise self._not_ours_error()
            return
        # For its advice on why there was no answer.
        self.models()

    def unload(self, name: str) -> None:
        # No read timeout: the server waits for the model's requests, and has its own limit.
        self._call("POST", "/models/unload", {"model": name}, None)

    def _call(
        self, method: str, path: str, body: Any, read_timeout: float | None
    ) -> dict[str, Any]:
        try:
            response = httpx.request(
                method,
                self._url + path,
                json=body,
                headers={b"authorization": f"Bearer {self._key}".encode()} if self._key else {},
                timeout=httpx.Timeout(_TIMEOUT_SECONDS, read=read_timeout),
                # A proxy that is meant for the internet cannot reach this machine's ports.
                trust_env=False,
            )
        except httpx.ConnectError:
            raise ServeError(
                f"no server is running at {self._url}: start one with `mlxserve serve`, "
                "or name yours with --host and --port"
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = describe(error)
            raise ServeError(
                f"no answer from {self._url} ({cause}): check --host and --port"
            ) from None
        if response.status_code == 401:
            problem = "refused that key" if self._key else "needs its key"
            raise ServeError(f"the server at {self._url} {problem}: set MLXSERVE_API_KEY")
        try:
            content = dict(response.json())
            if response.is_success:
                return content
            raise ServeError(str(content["error"]["message"]))
        except (ValueError, TypeError, KeyError):
            raise self._not_ours_error() from None

    def _not_ours_error(self) -> ServeError:
        return ServeError(f"what answers at {self._url} is not mlxserve: name yours with --port")


def _is_ours(model: Any) -> bool:
    return isinstance(model, dict) and model.get("owned_by") == "mlxserve"


def in_memory(models: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The models that are in any state but unloaded."""
    return [model for model in models if model["status"]["value"] != "unloaded"]
