"""This machine's chip, names and addresses. The last two change with the network."""

import functools
import ipaddress
import platform
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from cachetools.func import ttl_cache

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_ADDRESS_SECONDS = 5
_NAME_SECONDS = 60


@functools.cache
def chip() -> str:
    """The processor's name, such as "Apple M4 Max"."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        name = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    else:
        _, _, rest = Path("/proc/cpuinfo").read_text().partition("model name")
        name = rest.partition("\n")[0].partition(":")[2]
    return name.strip() or platform.machine()


def parse_address(text: str) -> Address | None:
    """An IP address, without an IPv6 zone or the IPv6 form of an IPv4 one. None for a name."""
    if ":" in text:
        text = text.partition("%")[0]
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address


def is_own_address(address: Address) -> bool:
    return address.is_loopback or address.is_unspecified or address in _interface_addresses()


def is_localhost(name: str) -> bool:
    return name == "localhost" or name.endswith(".localhost")


def is_own_name(name: str) -> bool:
    """Whether a host name, in lower case, means this machine. No name is looked up."""
    if is_localhost(name) or name == "host.docker.internal":
        return True
    hostname = socket.gethostname().lower()
    short_name = hostname.partition(".")[0]
    if name in (hostname, short_name, f"{short_name}.local"):
        return True
    return name.endswith(".local") and name == _bonjour_name()


@ttl_cache(ttl=_ADDRESS_SECONDS)
def _interface_addresses() -> set[Address | None]:
    interfaces = psutil.net_if_addrs().values()
    return {parse_address(entry.address) for entries in interfaces for entry in entries}


@ttl_cache(ttl=_NAME_SECONDS)
def _bonjour_name() -> str | None:
    """A Mac's name on its local network. Its host name differs if a DHCP server gave it one."""
    command = [shutil.which("scutil") or "/usr/sbin/scutil", "--get", "LocalHostName"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=2)
    except (OSError, subprocess.SubprocessError):
        return None
    return f"{done.stdout.strip().lower()}.local"
