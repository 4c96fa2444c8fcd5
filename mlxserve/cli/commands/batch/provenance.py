"""What decides a batch's answers besides its requests: a model's files, and some of its settings.

Each result records it, so that a batch is never finished by another model than the one that began.
"""

import hashlib
from pathlib import Path

import msgspec

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint import contents
from mlxserve.hub.checkpoint.fingerprint import fingerprint
from mlxserve.settings.declared import Settings, flag_name, names_affecting
from mlxserve.settings.options import Affects
from mlxserve.settings.sources import Config

# A digest for the files, and one for each setting that is not at its default, by its flag.
Provenance = dict[str, str]

FILES = "files"


def provenance(entry: Entry, config: Config) -> Provenance:
    """A model's provenance. It depends on what its files hold, so a copy of them has the same."""
    files = []
    for folder in entry.folders:
        files += [folder / name for name in contents.file_states(folder)]
    found = {FILES: fingerprint(files)}
    settings = entry.settings(config)
    # An adapter is among the files, and trust changes no answer that is given.
    for name in sorted(names_affecting(Affects.ANSWERS) - {"adapter", "trust_remote_code"}):
        value = getattr(settings, name)
        if value == getattr(Settings, name):
            continue
        if name == "chat_template" and Path(value).expanduser().is_file():
            value = Path(value).expanduser().read_bytes()
        found[flag_name(name)] = _digest(msgspec.json.encode(value, order="sorted"))
    return found


def difference(earlier: Provenance, now: Provenance) -> str | None:
    """In words, how an earlier run differed. None if it did not."""
    names = [name for name in earlier | now if earlier.get(name) != now.get(name)]
    causes = ["other weights or files" if name == FILES else f"another {name}" for name in names]
    return " and ".join(causes) or None


def stamps(entry: Entry) -> list[int]:
    """A quick check, within one run, that the model's files are still the same."""
    return [contents.stamp(folder) for folder in entry.folders]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
