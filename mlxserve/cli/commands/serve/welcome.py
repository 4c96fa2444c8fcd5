"""The message that `serve` prints at the start: its address, its models and a request to try."""

import json
import shlex

from mlxserve.api.server.ports import reachable_url, url
from mlxserve.cli.terminal import one_line
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.names import SUGGESTED_MODEL
from mlxserve.protocol.capabilities import TaskName, modalities

_MAX_LISTED = 12
# A path and a body for each task, in order of preference.
_EXAMPLES: dict[TaskName, tuple[str, dict[str, object]]] = {
    "chat": (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 200},
    ),
    "embedding": ("embeddings", {"input": "Hello"}),
    "rerank": ("rerank", {"query": "pets", "documents": ["a cat", "a car"]}),
    "speech": ("audio/transcriptions", {}),
    "tts": ("audio/speech", {"input": "Hello"}),
}


def welcome(entries: list[Entry], host: str, port: int, has_key: bool) -> str:
    if len(entries) == 1:
        lines = [f"Serving {entries[0].id} at {url(host, port)}"]
    else:
        lines = [f"Serving {len(entries)} models at {url(host, port)}"]
        lines += [f"  {entry.id} ({_purpose(entry)})" for entry in entries[:_MAX_LISTED]]
    if len(entries) > _MAX_LISTED:
        lines.append(f"  and {len(entries) - _MAX_LISTED} more, which `mlxserve list` shows")
    usable = [
        entry
        for entry in entries
        if entry.task in _EXAMPLES and not entry.checkpoint.why_unloadable
    ]
    if usable:
        lines += [
            "Open that address in a browser, or try:",
            f"  {_curl(usable, reachable_url(host, port), has_key)}",
        ]
    else:
        lines.append(f"Download a model on the page, or by `mlxserve pull {SUGGESTED_MODEL}`")
    return "\n".join(map(one_line, lines))


def _purpose(entry: Entry) -> str:
    """What a model is for: a chat model's inputs, or another model's task."""
    if entry.checkpoint.why_unloadable:
        return "cannot run: `mlxserve list` says why"
    if entry.task == "chat":
        return ", ".join(modalities(entry.task, entry.unsupported_inputs))
    return entry.task


def _curl(entries: list[Entry], address: str, has_key: bool) -> str:
    """An example request for the smallest model of the preferred task, which loads soonest."""
    tasks = list(_EXAMPLES)
    entry = min(entries, key=lambda model: (tasks.index(model.task), model.checkpoint.stored_bytes))
    path, body = _EXAMPLES[entry.task]
    if body:
        content = ["-d", json.dumps({"model": entry.id} | body)]
    else:
        content = ["--form-string", f"model={entry.id}", "-F", "file=@recording.wav"]
    if entry.task == "tts":
        content += ["-o", "hello.mp3"]
    command = shlex.join(["curl", f"{address}/v1/{path}", *content])
    if has_key:
        # Not quoted with the rest, since the shell has to expand it.
        command += ' -H "Authorization: Bearer $MLXSERVE_API_KEY"'
    return command
