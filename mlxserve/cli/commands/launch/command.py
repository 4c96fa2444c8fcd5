"""Starts a server, and runs the agent against it until the agent exits.

The agent is configured through its environment and arguments, so none of its files changes.
"""

import argparse
import asyncio
import json
import logging
import os
import shutil
import signal
import sys

from mlxserve.cli.local_server import local_server
from mlxserve.cli.resolve import model_name, resolve_served, with_model
from mlxserve.cli.server_setup import router_for
from mlxserve.cli.terminal import note
from mlxserve.protocol.errors import ServeError
from mlxserve.router.router import Router
from mlxserve.router.tasks.gate import require
from mlxserve.settings.sources import Config

_PACKAGES = {"claude": "@anthropic-ai/claude-code", "codex": "@openai/codex"}
_KEY_VARIABLES = {"claude": "ANTHROPIC_AUTH_TOKEN", "codex": "MLXSERVE_API_KEY"}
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
    entry = resolve_served(with_model(config, model_name(config, "chat")))
    require(entry, "chat")
    router = router_for(config, entry)
    status = asyncio.run(_launch(router, program, arguments))
    # As a shell reports a program that a signal ended.
    sys.exit(status if status >= 0 else 128 - status)


async def _launch(router: Router, program: str, arguments: argparse.Namespace) -> int:
    """Load the model, run the agent until it exits, and return its exit status."""
    entry = router.only
    assert entry
    router.follow_files()
    async with local_server(router) as served:
        note(f"Loading {entry.id}")
        await router.workers.load(entry)
        context_length = (await router.workers.describe(entry)).context_length or 0
        configure = _claude if arguments.agent == "claude" else _codex
        flags, variables = configure(served.url, served.name, context_length)
        # The key goes only in the environment, since other users can list arguments.
        variables[_KEY_VARIABLES[arguments.agent]] = served.key or "unused"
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
    flags = []
    for key, value in settings.items():
        flags += ["-c", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    return flags, {}
