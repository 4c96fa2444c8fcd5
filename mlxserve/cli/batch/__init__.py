"""`mlxserve batch`: runs a file in the format of OpenAI's Batch API."""

from mlxserve.cli.batch.command import main

__all__ = ["main"]
