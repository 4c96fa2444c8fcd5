"""Gets at the bytes behind a data URI, a URL or a path. Nothing is ever written to disk."""

import asyncio
import contextlib
import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import unquote, urlsplit

import msgspec

from mlxserve.media import data_uri
from mlxserve.media.allowlist import Allowlist
from mlxserve.media.budget import Reserve, check_size
from mlxserve.media.pool import CancelToken, MediaPool
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.parts import Source
from mlxserve.settings.declared import Settings

if TYPE_CHECKING:
    from mlxserve.media.fetch import Fetcher

# Opens a source. Call it on the pool: a local file is opened, and so checked, each time.
Opener = Callable[[], AbstractContextManager[BinaryIO]]

_MAX_URL_BYTES = 16384
_FORMS = "expected a data URI, an http or https URL, or a local file"


class SourceOpener:
    """Resolves sources to readable files.

    With no allowlist any local file is read. That is for the command line, whose user names them.
    """

    def __init__(self, settings: Settings, pool: MediaPool, allowlist: Allowlist | None) -> None:
        self._settings = settings
        self._pool = pool
        self._allowlist = allowlist
        self._fetcher: Fetcher | None = None
        self._starting = asyncio.Lock()

    def reconfigure(self, settings: Settings, allowlist: Allowlist) -> None:
        self._settings, self._allowlist = settings, allowlist

    async def close(self) -> None:
        if self._fetcher:
            await self._fetcher.close()

    async def opener(self, source: Source, reserve: Reserve, token: CancelToken) -> Opener:
        """Decode or download a source if need be, and return a function that opens it."""
        location = source.location
        if isinstance(location, io.BytesIO):
            check_size(location.seek(0, io.SEEK_END), self._settings)
            return _in_memory(location)
        if source.is_base64 or data_uri.is_data_uri(location):
            size = len(location) * 3 // 4
            check_size(size, self._settings)
            await reserve(size)
            return _in_memory(await self._pool.run(token, lambda: data_uri.decode(location, token)))
        if bytes(location[:1]) != b'"' or not 2 < len(location) <= _MAX_URL_BYTES:
            raise ServeError(_FORMS)
        text = msgspec.json.decode(location, type=str)
        url = urlsplit(text)
        if url.scheme in ("http", "https"):
            return _in_memory(await (await self._client(token)).fetch(text.strip(), reserve))
        if url.scheme == "file" and url.netloc in ("", "localhost"):
            # Not `url.path`: people leave `#` and `?` in a file's name unescaped.
            text = unquote(text.partition(":")[2].removeprefix(f"//{url.netloc}"))
        elif "://" in text:
            raise ServeError(_FORMS)
        allowlist = self._allowlist
        if allowlist is not None:
            return lambda: allowlist.open(text)
        return await self._pool.run(token, lambda: _any_file(Path(text).expanduser()))

    async def _client(self, token: CancelToken) -> "Fetcher":
        """Return the downloader, which is created on first use."""

        def start() -> "Fetcher":
            from mlxserve.media.fetch import Fetcher

            return Fetcher(self._settings)

        async with self._starting:
            if self._fetcher is None:
                # Importing httpx and reading the root certificates take too long for the loop.
                self._fetcher = await self._pool.run(token, start)
        self._fetcher.settings = self._settings
        return self._fetcher


def _in_memory(content: io.BytesIO) -> Opener:
    return lambda: contextlib.nullcontext(content)


def _any_file(path: Path) -> Opener:
    try:
        with path.open("rb") as file:
            # Decoders seek, which a pipe cannot.
            if not file.seekable():
                return _in_memory(io.BytesIO(file.read()))
            return lambda: path.open("rb")
    except OSError as error:
        raise ServeError(f"it cannot be read ({error.strerror})") from None
