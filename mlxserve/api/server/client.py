"""Tells clients apart: by a named key, or else by the machines and the site that a request is from.

Anyone can write a header, so a header is only ever added to the peer's address. Another machine
can forge one to become a new client, but never to become someone else.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator

from mlxserve.protocol.client import LOCAL
from mlxserve.settings.declared import Settings
from mlxserve.system.machine import is_own_address, is_own_name, parse_address

# Reverse proxies list their clients' addresses in these, or in the standard `Forwarded`.
_ADDRESS_HEADERS = ("x-forwarded-for", "x-real-ip", "cf-connecting-ip")
_FORWARDED_FOR = re.compile(r'\bfor="?([^";,]+)', re.IGNORECASE)


def identify_person(name: str) -> str:
    """Return the client of a named key. It is the same from any machine, and with a new secret."""
    return hashlib.sha256(f"key {name.casefold()}".encode()).hexdigest()[:32]


def identify(
    settings: Settings,
    peer: str,
    headers: Iterable[tuple[str, str]],
    host: str = "",
    site: str = "",
) -> str:
    """Return the client of a request that has no named key.

    `host` is the name that it called the server by. `site` is the origin of a page that only
    --cors-origin admits.
    """
    if not settings.isolate_clients:
        return LOCAL
    hops = {_without_port(hop) for hop in (peer, *_forwarded_addresses(headers))}
    machines = sorted(hop for hop in hops if not _is_this_machine(hop))
    if not machines and _is_silent_proxy(peer, host, settings):
        machines = [f"through {host}"]
    if not machines and not site:
        return LOCAL
    return hashlib.sha256(repr((machines, site)).encode()).hexdigest()[:32]


def _is_silent_proxy(peer: str, host: str, settings: Settings) -> bool:
    """Whether a request shows, by its host alone, that a proxy on this machine passed it on."""
    address = parse_address(_without_port(peer))
    if not host or address is None or not address.is_loopback:
        return False
    return not (host == settings.host.lower() or _is_this_machine(host) or is_own_name(host))


def _forwarded_addresses(headers: Iterable[tuple[str, str]]) -> Iterator[str]:
    for name, value in headers:
        if name in _ADDRESS_HEADERS:
            yield from (hop.strip() for hop in value.split(",") if hop.strip())
        elif name == "forwarded":
            yield from _FORWARDED_FOR.findall(value)


def _without_port(hop: str) -> str:
    """An address in its usual form. The port differs from one connection to the next."""
    if hop.startswith("["):
        hop = hop[1:].partition("]")[0]
    elif hop.count(":") == 1:
        hop = hop.partition(":")[0]
    return str(parse_address(hop) or hop)


def _is_this_machine(hop: str) -> bool:
    address = parse_address(hop)
    return address is not None and is_own_address(address)
