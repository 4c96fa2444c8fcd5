"""`mlxserve batch`: runs a file in the format of OpenAI's Batch API."""

from mlxserve.cli.commands.batch.command import main

__all__ = ["main"]
