"""Formats a server's address as a URL."""

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def reachable_url(host: str, port: int) -> str:
    """The URL for a client on this machine. A wildcard address becomes loopback."""
    return url(_LOOPBACK.get(host, host), port)
