"""Opens the listening socket, on a port that no other program answers on, and gives its URL."""

import errno
import socket

from mlxserve.protocol.errors import ServeError

_LOOPBACK_FOR = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_CONNECT_SECONDS = 1.0


def listen(host: str, port: int) -> socket.socket:
    """Bind the listening socket, or raise an error that names the flag to change."""
    in_use = ServeError(f"port {port} is in use: choose another with --port")
    if is_taken(host, port):
        raise in_use
    try:
        listener = socket.create_server((host, port), family=_family(host), backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise in_use from None
        raise ServeError(f"cannot listen on --host {host} --port {port}: {error}") from None
    # Connections inherit this. Without it, a token can wait 40 ms for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def reachable_url(host: str, port: int) -> str:
    """The URL for a client on this machine. A wildcard address becomes loopback."""
    return url(_LOOPBACK_FOR.get(host, host), port)


def is_taken(host: str, port: int) -> bool:
    """Whether another program answers at this address.

    A listener needs SO_REUSEADDR, to start while the last one's connections linger. On macOS that
    also lets it bind 127.0.0.1 beside a program on 0.0.0.0, and take that program's clients.
    """
    try:
        # Without that option, this succeeds only if nothing at all holds the port.
        with socket.socket(_family(host)) as probe:
            probe.bind((host, port))
    except OSError as error:
        return error.errno == errno.EADDRINUSE and _answers(_LOOPBACK_FOR.get(host, host), port)
    return False


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
