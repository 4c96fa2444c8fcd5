"""A module for each command, with its `add_arguments(parser)` and its `main(arguments, config)`.

Only the command that is named is imported, but `completion` imports them all as a shell starts. So
a command with slow imports is a package, whose `main` imports the rest from its `command.py`.
"""

import importlib
from types import ModuleType

# In the order of `mlxserve --help`.
SUMMARIES = {
    "serve": "Serve one model, or folders of them, over HTTP.",
    "open": "Open a running server's page as its owner, to manage it.",
    "run": "Chat with a model, or answer one prompt.",
    "batch": "Run a file of requests, in OpenAI's batch format.",
    "transcribe": "Turn recordings, or live sound, into text.",
    "speak": "Turn text into speech, and play it or save it.",
    "launch": "Start a coding agent on a local model.",
    "search": "Find MLX models on Hugging Face, and see whether they fit.",
    "pull": "Download models from Hugging Face, or update them.",
    "convert": "Write a quantized copy of a model.",
    "list": "List the models on disk.",
    "show": "Describe a model, and the memory that it needs.",
    "rm": "Delete models from the disk.",
    "ps": "List a server's models in memory, and its requests in progress.",
    "cancel": "End requests that a server has in progress.",
    "stop": "Unload models from a server's memory.",
    "keys": "Make, list and revoke a key for each person.",
    "service": "Keep a server running in the background, on macOS.",
    "doctor": "Check this computer and its models, and say what to fix.",
    "verify": "Check that the engine computes what the model's library does.",
    "tune": "Find the fastest way to run a model on this machine.",
    "train-drafter": "Train a small head that speeds a model up.",
    "cache": "Show or empty the prompts that are cached on disk.",
    "bench": "Measure a server as its clients see it.",
    "completion": "Print a shell's completion script.",
}
ALIASES = {"list": ["ls"]}


def import_command(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
