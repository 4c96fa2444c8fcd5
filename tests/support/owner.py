"""A server whose owner has a scratch home, a settings file and a fake Hub."""

import contextlib

from tests.support.hub import Hub, User
from tests.support.server import Server

SETTINGS = '# Kept by hand\ndtype = "float32"  # as the references are\n'


def files_of(folder):
    """A checkpoint's files, for the fake Hub to serve."""
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@contextlib.contextmanager
def owned_server(home, *arguments, **variables):
    """Yield a server with its `hub`, `user`, `settings` file, and the `token` of its owner."""
    settings = home / "config.toml"
    settings.write_text(SETTINGS)
    with Hub() as hub:
        variables |= {"HF_ENDPOINT": hub.url, "MLXSERVE_CONFIG": settings, "XDG_STATE_HOME": home}
        user = User(home, **variables)
        with Server(*arguments, **user.variables) as server:
            server.hub, server.user, server.settings = hub, user, settings
            server.token = user("open", "--token").stdout.strip()
            server.as_owner = {"x-api-key": server.token}
            yield server
