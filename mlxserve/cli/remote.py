"""A running server, as `ps` and `stop` reach it."""

from typing import Any

import httpx

from mlxserve.cli.address import reachable_url
from mlxserve.core.errors import ServeError, describe
from mlxserve.core.settings import Settings

_PATIENCE_SECONDS = 30


class Remote:
    def __init__(self, settings: Settings) -> None:
        self._url = reachable_url(settings.host, settings.port)
        self._key = settings.api_key

    def models(self) -> list[dict[str, Any]]:
        models = self._call("GET", "/models", None, _PATIENCE_SECONDS).get("data")
        if not isinstance(models, list) or not all(map(_is_ours, models)):
            raise self._stranger()
        return models

    def unload(self, name: str) -> None:
        # The server waits for the model's requests, and has its own limit for that.
        self._call("POST", "/models/unload", {"model": name}, None)

    def _call(self, method: str, path: str, body: Any, patience: float | None) -> dict[str, Any]:
        try:
            response = httpx.request(
                method,
                self._url + path,
                json=body,
                headers={b"authorization": f"Bearer {self._key}".encode()} if self._key else {},
                timeout=httpx.Timeout(_PATIENCE_SECONDS, read=patience),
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
            lack = "refused that key" if self._key else "needs its key"
            raise ServeError(f"the server at {self._url} {lack}: set MLXSERVE_API_KEY")
        try:
            content = dict(response.json())
            if response.is_success:
                return content
            raise ServeError(str(content["error"]["message"]))
        except (ValueError, TypeError, KeyError):
            raise self._stranger() from None

    def _stranger(self) -> ServeError:
        return ServeError(f"what answers at {self._url} is not mlxserve: name yours with --port")


def _is_ours(model: Any) -> bool:
    return isinstance(model, dict) and model.get("owned_by") == "mlxserve"


def in_memory(models: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [each for each in models if each["status"]["value"] != "unloaded"]
