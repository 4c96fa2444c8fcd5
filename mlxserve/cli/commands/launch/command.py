"""Starts a server, and runs the agent against it until the agent exits.

The agent is configured through its environment and arguments, so none of its files changes.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import sys
from collections.abc import Iterator

from mlxserve.api.server.ports import listen
from mlxserve.api.server.server import HTTPServer
from mlxserve.cli.address import url
from mlxserve.cli.local_server import router_for
from mlxserve.cli.resolve import choose_model
from mlxserve.protocol.errors import ServeError
from mlxserve.router.router import Router
from mlxserve.router.tasks.gate import require
from mlxserve.settings.sources import Config

_PACKAGES = {"claude": "@anthropic-ai/claude-code", "codex": "@openai/codex"}
# A first prefill on a large model takes minutes.
_API_TIMEOUT_MS = 3_600_000
_CLAUDE_MODELS = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)


def main(arguments: argparse.Namespace, config: Config) -> None:
    agent = arguments.agent
    program = shutil.which(agent)
    if program is None:
        raise ServeError(f"`{agent}` is not on the PATH: `npm install -g {_PACKAGES[agent]}`")
    entry = choose_model(config, "chat")
    require(entry, "chat")
    router = router_for(config, entry)
    with listen("127.0.0.1", 0) as listener:
        status = asyncio.run(_launch(listener, router, program, arguments))
    sys.exit(status if status >= 0 else 128 - status)


class _BackgroundServer(HTTPServer):
    """A server that installs no signal handlers, since signals are for the agent."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def _launch(
    listener: socket.socket, router: Router, program: str, arguments: argparse.Namespace
) -> int:
    """Load the model, run the agent until it exits, and return its exit status."""
    server, entry = _BackgroundServer(router), router.only
    assert entry
    router.follow_files()
    serving = asyncio.create_task(server.serve([listener]))
    try:
        print(f"Loading {entry.id}", file=sys.stderr)
        await router.workers.load(entry)
        context = (await router.workers.describe(entry)).context_length or 0
        setup = _claude if arguments.agent == "claude" else _codex
        flags, variables = setup(url(*listener.getsockname()), entry.id, context)
        # The key goes only in the environment, since other users can list arguments.
        name = "ANTHROPIC_AUTH_TOKEN" if arguments.agent == "claude" else "MLXSERVE_API_KEY"
        variables[name] = router.settings.api_key or "unused"
        # The terminal is the agent's from here on, and so is Ctrl-C.
        logging.disable()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, lambda: None)
        agent = await asyncio.create_subprocess_exec(
            program, *flags, *arguments.passed_on, env=os.environ | variables
        )
        for number in (signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, agent.send_signal, number)
        return await agent.wait()
    finally:
        server.should_exit = True
        await serving
        await router.close()


def _claude(address: str, model: str, context: int) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment variables that point Claude Code at our server."""
    variables = dict.fromkeys(_CLAUDE_MODELS, model) | {
        "ANTHROPIC_BASE_URL": address,
        "ANTHROPIC_API_KEY": "",
        "CLAUDE_CODE_USE_BEDROCK": "",
        "CLAUDE_CODE_USE_VERTEX": "",
        "CLAUDE_CODE_USE_FOUNDRY": "",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(min(32000, context // 4)),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(_API_TIMEOUT_MS),
    }
    # Also passed as an argument, since the `env` of its settings file overrides its environment.
    return ["--settings", json.dumps({"env": variables})], variables


def _codex(address: str, model: str, context: int) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment variables that point Codex at our server."""
    settings = {
        "model": model,
        "model_context_window": context,
        "model_provider": "mlxserve",
        "model_providers.mlxserve.name": "mlxserve",
        "model_providers.mlxserve.base_url": f"{address}/v1",
        "model_providers.mlxserve.env_key": "MLXSERVE_API_KEY",
        "model_providers.mlxserve.wire_api": "responses",
    }
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())
    return [word for pair in pairs for word in ("-c", pair)], {}
