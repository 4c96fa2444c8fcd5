"""The server takes no port that another program answers on."""

import functools
import socket

import pytest

from mlxserve.api.server.ports import listen
from mlxserve.protocol.errors import ServeError


def test_a_port_is_in_use_even_if_the_system_would_share_it(monkeypatch):
    # With this option, Linux allows the second bind as macOS does beside a wildcard address.
    sharing = functools.partial(socket.create_server, reuse_port=True)
    monkeypatch.setattr(socket, "create_server", sharing)
    with sharing(("127.0.0.1", 0)) as other, pytest.raises(ServeError, match="is in use"):
        listen("127.0.0.1", other.getsockname()[1])


def test_a_server_restarts_while_its_old_connections_linger():
    with listen("127.0.0.1", 0) as first, socket.create_connection(first.getsockname()):
        address = first.getsockname()
        first.accept()[0].close()
    with listen(*address) as second:
        assert second.getsockname() == address
