"""Downloads media by URL, guarded against server-side request forgery (SSRF)."""

import asyncio
import contextlib
import io
import ipaddress
import socket

import httpx

from mlxserve import __version__
from mlxserve.media.budget import Reserve, check_size
from mlxserve.protocol.errors import Fault, ServeError, plain_cause
from mlxserve.settings.declared import Settings

MAX_REDIRECTS = 5
_CONNECT_SECONDS = 10.0
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def is_public(text: str) -> bool:
    """Whether an IP address is on the public internet."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        # These carry an IPv4 address, which is where the packets go.
        inner = address.ipv4_mapped or address.sixtofour
        if address in _NAT64:
            inner = ipaddress.IPv4Address(address.packed[-4:])
        if inner:
            return is_public(str(inner))
        if address.is_site_local or address.is_reserved:
            return False
    return address.is_global and not address.is_multicast


class Fetcher:
    """Downloads URLs on one event loop, with a bare transport: no cookies, proxies or logins."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Connections are pooled by address: a kept one could serve a name that TLS never checked.
        self._transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    async def close(self) -> None:
        await self._transport.aclose()

    async def fetch(self, location: str, reserve: Reserve) -> io.BytesIO:
        """Download a URL into memory within --media-timeout, reserving its bytes as they come."""
        seconds = self.settings.media_timeout
        try:
            async with asyncio.timeout(seconds) as deadline:
                async with contextlib.aclosing(await self._follow(httpx.URL(location))) as response:
                    return await self._read(response, _pausing_deadline(reserve, deadline))
        except TimeoutError:
            message = f"the download took over {seconds:g} s (--media-timeout)"
            raise ServeError(message, Fault.FETCH_FAILED) from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            transient = isinstance(error, httpx.HTTPError | OSError)
            raise _failure(f"the download failed ({plain_cause(error)})", transient) from None

    async def _follow(self, url: httpx.URL) -> httpx.Response:
        """Follow redirects, checking the address of each."""
        for _ in range(MAX_REDIRECTS + 1):
            response = await self._get(url)
            if response.status_code == 200:
                return response
            await response.aclose()
            if not response.has_redirect_location:
                status = response.status_code
                raise _failure(
                    f"{url.host} answered {status}", status in (408, 429) or status >= 500
                )
            url = url.join(response.headers["location"])
        raise ServeError(f"the download was redirected more than {MAX_REDIRECTS} times")

    async def _get(self, url: httpx.URL) -> httpx.Response:
        """Send one GET to the very address that was checked, so DNS rebinding cannot change it."""
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise ServeError("only valid http and https URLs are downloaded")
        name = url.raw_host.decode()
        addresses = await resolve(name)
        if not self.settings.allow_private_urls:
            addresses = list(filter(is_public, addresses))
        headers = {
            "host": url.netloc.decode(),
            "user-agent": f"mlxserve/{__version__}",
            "accept": "*/*",
            "accept-encoding": "identity",
        }
        extensions = {"sni_hostname": name, "timeout": {"connect": _CONNECT_SECONDS}}
        for address in addresses:
            pinned = url.copy_with(host=address)
            try:
                request = httpx.Request("GET", pinned, headers=headers, extensions=extensions)
                return await self._transport.handle_async_request(request)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if address == addresses[-1]:
                    raise
        raise ServeError(f"{url.host} is a private address: allow those with --allow-private-urls")

    async def _read(self, response: httpx.Response, reserve: Reserve) -> io.BytesIO:
        content, reserved = io.BytesIO(), 0
        stated = int(response.headers.get("content-length", 0))
        async for chunk in response.aiter_raw():
            size = max(stated, content.tell() + len(chunk))
            if size > reserved:
                check_size(size, self.settings)
                await reserve(size - reserved)
                reserved = size
            content.write(chunk)
        return content


def _failure(message: str, transient: bool) -> ServeError:
    return ServeError(message, Fault.FETCH_FAILED if transient else Fault.INVALID)


def _pausing_deadline(reserve: Reserve, deadline: asyncio.Timeout) -> Reserve:
    """Wrap `reserve`, so that a wait for memory does not count against the download's time."""

    async def paused(size: int) -> None:
        clock = asyncio.get_running_loop().time
        left = (deadline.when() or 0) - clock()
        deadline.reschedule(None)
        await reserve(size)
        deadline.reschedule(clock() + left)

    return paused
