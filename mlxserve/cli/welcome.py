"""What `serve` says at the start: its address, its models, and a request to try."""

import json
import shlex

from mlxserve.cli.address import reachable_url, url
from mlxserve.cli.terminal import one_line
from mlxserve.core.capabilities import TaskName, modalities
from mlxserve.hub.entry import Entry
from mlxserve.hub.names import SUGGESTED_MODEL

_MOST_LISTED = 12
# The best first.
_EXAMPLES: dict[TaskName, tuple[str, dict[str, object]]] = {
    "chat": (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 200},
    ),
    "embedding": ("embeddings", {"input": "Hello"}),
    "rerank": ("rerank", {"query": "pets", "documents": ["a cat", "a car"]}),
    "speech": ("audio/transcriptions", {}),
}


def welcome(entries: list[Entry], host: str, port: int, has_key: bool) -> str:
    served = entries[0].id if len(entries) == 1 else f"{len(entries)} models"
    lines = [f"Serving {served} at {url(host, port)}"]
    if entries[1:]:
        lines += [f"  {each.id} ({_use(each)})" for each in entries[:_MOST_LISTED]]
    if others := len(entries[_MOST_LISTED:]):
        lines.append(f"  and {others} more, which `mlxserve list` shows")
    if entries:
        lines += [
            "Open that address in a browser, or try:",
            f"  {_curl(entries, reachable_url(host, port), has_key)}",
        ]
    else:
        lines.append(
            f"No restart is needed after a download, as by `mlxserve pull {SUGGESTED_MODEL}`"
        )
    return "\n".join(map(one_line, lines))


def _use(entry: Entry) -> str:
    return (
        ", ".join(modalities(entry.task, entry.unsupported_inputs))
        if entry.task == "chat"
        else entry.task
    )


def _curl(entries: list[Entry], address: str, has_key: bool) -> str:
    """For the smallest model, which loads soonest. One with no weights is broken."""
    tasks = list(_EXAMPLES)
    entry = min(entries, key=lambda e: (not e.stored_bytes, tasks.index(e.task), e.stored_bytes))
    path, body = _EXAMPLES[entry.task]
    if body:
        content = ["-d", json.dumps({"model": entry.id} | body)]
    else:
        content = ["--form-string", f"model={entry.id}", "-F", "file=@recording.wav"]
    key = ' -H "Authorization: Bearer $MLXSERVE_API_KEY"' * has_key
    return shlex.join(["curl", f"{address}/v1/{path}", *content]) + key
