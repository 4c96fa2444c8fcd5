"""MLX's hostfile, and the environment that its back ends expect of each rank."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from mlxserve.protocol.errors import ServeError, describe

_THIS_MACHINE = ("127.0.0.1", "localhost")


class Host(Struct):
    """One machine of a hostfile."""

    ssh: Annotated[str, Meta(pattern=r"^[^-\s]\S*$")]
    ips: list[str] = []
    rdma: list[Any] = []
    # Not in MLX's format: the paths of Python and the model, where they differ from this machine's.
    python: str | None = None
    model: str | None = None

    @property
    def is_local(self) -> bool:
        return self.ssh in _THIS_MACHINE


class Hosts(Struct):
    """A hostfile. The first host is this machine."""

    hosts: Annotated[list[Host], Meta(min_length=2)]
    backend: Literal["", "ring", "jaccl", "jaccl-ring"] = ""
    envs: list[str] = []

    @property
    def is_ring(self) -> bool:
        return self.backend in ("", "ring")

    @property
    def variables(self) -> dict[str, str]:
        return dict(setting.partition("=")[::2] for setting in self.envs)

    def listening(self, rank: int) -> list[str]:
        """The addresses at which a rank needs a port. JACCL has only its coordinator's."""
        if self.is_ring:
            return self.hosts[rank].ips
        if rank == 0:
            return self.hosts[0].ips[:1]
        return []

    def environment(self, addresses: list[list[str]]) -> tuple[dict[str, str], dict[str, str]]:
        """Variables, and the contents of the files that other variables are to name."""
        if self.is_ring:
            return {}, {"MLX_HOSTFILE": json.dumps(addresses)}
        variables = {"MLX_JACCL_COORDINATOR": addresses[0][0]}
        if self.backend == "jaccl-ring":
            variables["MLX_JACCL_RING"] = "1"
        return variables, {"MLX_IBV_DEVICES": json.dumps([host.rdma for host in self.hosts])}


def read_hosts(path: str) -> Hosts:
    try:
        content = json.loads(Path(path).expanduser().read_bytes())
        if isinstance(content, list):
            content = {"hosts": content}
        hosts = msgspec.convert(content, Hosts)
    except OSError as error:
        raise ServeError(f"--hostfile {path} cannot be read ({error.strerror})") from None
    except ValueError as error:
        message = f"--hostfile {path} is not MLX's list of two hosts or more ({describe(error)})"
        raise ServeError(message) from None
    for rank, host in enumerate(hosts.hosts):
        if not host.ips and (hosts.is_ring or rank == 0):
            raise ServeError(f"--hostfile {path}: {host.ssh} has no `ips`")
        if not hosts.is_ring and len(host.rdma) != len(hosts.hosts):
            raise ServeError(f"--hostfile {path}: {host.ssh} needs an `rdma` item for each host")
    return hosts


def python_on(host: Host) -> str:
    return host.python or portable(Path(sys.executable))


def portable(path: Path) -> str:
    """A path from `~` if it can be, since another machine's user may have another home."""
    home = Path.home()
    if path.is_relative_to(home):
        return f"~/{path.relative_to(home)}"
    return str(path)
