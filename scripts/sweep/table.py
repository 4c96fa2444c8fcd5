"""Reads and writes docs/families.md, which is also where the sweep keeps its results."""

import textwrap
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
_NOTE_CHARACTERS = 150
_STATUSES = {
    "batched": "Requests share each forward pass",
    "alone": "One request runs at a time, on the library's own cache. There are no drafts, "
    "`--kv-bits` or disk cache",
    "refused": "It does not generate a token at a time, or it attends to its prompt in a way that "
    "the engine does not support. `pull` and `list` say so",
    "untried": "The sweep has no tiny checkpoint that the library runs on a CPU. mlxserve still "
    "loads it, so run `mlxserve verify` on the real one",
    "wrong": "It differs from the library, or fails although mlxserve loads it",
}
_INTRODUCTION = """\
# Model families

<!-- Written by `python -m scripts.sweep`. Edit scripts/sweep/table.py, not this page. -->

How mlxserve serves each text-generating family in {libraries}.
Encoders are in [Embeddings](embeddings.md).

## Method

`uv run python -m scripts.sweep` builds a tiny checkpoint of each family, with random float32
weights, and runs [`mlxserve verify`](commands.md)'s checks on it, on the CPU, with replies of a
few tokens and prompts of up to 200. The log-probabilities must match those of the library's own
loop: for a request alone, after a hit in the memory and disk caches, in a batch of unequal rows,
with drafts, and with a picture. That shows that mlxserve runs a family as its library does. It does
not show that the library matches the code of the model's authors.

A family is named by its module, which is usually its `model_type`. Where both libraries have one,
mlx-vlm runs a checkpoint that takes pictures, and mlx-lm any other. Where a library's own result
depends on how a prompt is chunked or batched, `models/patches.py` corrects the model, for the
engine and for the loop that it is compared with.

## Counts

| Status | Families | Meaning |
|---|---|---|
{counts}

Of the families that ran and have a vision tower, {yes} take pictures and {refused} refuse them.
Pictures are untried for {untried} more, since the sweep has no tiny tower or processor that works.

A note that begins "Prefill has passes of its own" means that the family's prompts do not share a
forward pass with other requests' decoding. That costs some speed under load, and changes no answer.

## Families

| Family | Library | Status | Pictures | Note |
|---|---|---|---|---|
"""


class Outcome(NamedTuple):
    """What became of a family."""

    status: str
    # For a family with a vision tower: yes, refused or untried.
    pictures: str = ""
    note: str = ""


def libraries():
    return f"mlx-lm {version('mlx-lm')} and mlx-vlm {version('mlx-vlm')}"


def read(page=PAGE):
    """The page's outcomes by (name, library), unless the libraries have been upgraded."""
    text = page.read_text() if page.exists() else ""
    lines = text.splitlines() if libraries() in text else []
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:3] == "| `")
    return {(name.strip("`"), library): Outcome(*rest) for name, library, *rest in rows}


def write(outcomes, page=PAGE):
    statuses = Counter(outcome.status for outcome in outcomes.values())
    pictures = Counter(outcome.pictures for outcome in outcomes.values())
    text = _INTRODUCTION.format(
        libraries=libraries(),
        counts="\n".join(_row(name, statuses[name], sense) for name, sense in _STATUSES.items()),
        **{name: pictures[name] for name in ("yes", "refused", "untried")},
    )
    for name, library in sorted(outcomes, key=lambda key: (key[0].lower(), key[1])):
        outcome = outcomes[name, library]
        note = textwrap.shorten(outcome.note.replace("|", "/"), _NOTE_CHARACTERS, placeholder="…")
        cells = outcome.status, outcome.pictures, note[:1].upper() + note[1:]
        text += _row(f"`{name}`", library, *cells) + "\n"
    page.write_text(text)


def _row(*cells):
    return f"| {' | '.join(map(str, cells))} |"
