"""Applies a client's settings one value at a time, so that a bad one does not void the rest."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from mlxserve.api.dialects.realtime import session
from mlxserve.api.dialects.realtime.session import SessionConfig
from mlxserve.api.server.decoding import decode
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import notify

_TRANSCRIPTION = "audio.input.transcription"
_DETECTION = "audio.input.turn_detection"
# The objects whose fields are set separately. Any other value is replaced whole.
_SECTIONS: dict[str, type[msgspec.Struct]] = {
    "audio": session.AudioConfig,
    "audio.input": session.AudioInputConfig,
    "audio.input.format": session.AudioFormat,
    _TRANSCRIPTION: session.TranscriptionConfig,
    _DETECTION: session.TurnDetection,
    "audio.output": session.AudioOutputConfig,
    "audio.output.format": session.AudioFormat,
    "reasoning": session.ReasoningConfig,
}
_PATHS = set(SessionConfig.__struct_fields__) | {
    f"{path}.{name}" for path, section in _SECTIONS.items() for name in section.__struct_fields__
}
_BETA_NAMES = {
    "input_audio_format": "audio.input.format",
    "output_audio_format": "audio.output.format",
    "input_audio_transcription": _TRANSCRIPTION,
    "turn_detection": _DETECTION,
    "voice": "audio.output.voice",
    "speed": "audio.output.speed",
    "modalities": "output_modalities",
    "max_response_output_tokens": "max_output_tokens",
}
_BETA_FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
# A client may send back the whole session, and `tracing` is for OpenAI's dashboard.
_IGNORED = frozenset({"id", "object", "expires_at", "tracing", "type"})
# Going on without one of these would give noise or a wrong answer, so a bad one is an error.
# Any other is only a notice, since voice clients hang up at the first error.
_ESSENTIAL = (
    "audio.input.format",
    "audio.output.format",
    "audio.output.model",
    _TRANSCRIPTION,
    "model",
    "instructions",
    "tools",
    "tool_choice",
)


class Change(NamedTuple):
    """One value of an update, and its dotted path in the session."""

    path: str
    value: Any


class Update:
    """A session with some changes applied, and the errors for those that were refused."""

    def __init__(self, base: SessionConfig, fields: dict[str, Any]) -> None:
        self._base = base
        self.session = base
        self.applied: list[Change] = []
        self.errors: list[ServeError] = []
        for name, value in fields.items():
            if name not in _IGNORED:
                for change in _changes(_BETA_NAMES.get(name, name), value):
                    self._apply(change)

    def sets(self, path: str) -> bool:
        """Whether a change at this path, or under it, is applied."""
        return any(_is_within(change.path, path) for change in self.applied)

    def refuse(self, path: str, error: ServeError) -> None:
        """Take back the changes at a path, which a model has turned out not to accept."""
        kept = [change for change in self.applied if not _is_within(change.path, path)]
        self.session, self.applied = self._base, []
        for change in kept:
            self._apply(change)
        self._report(path, error)

    def _apply(self, change: Change) -> None:
        if change.path not in _PATHS:
            if change.value:
                name = change.path[:100]
                notify(f"left out `{name}`, which this server lacks", name)
            return
        fields = msgspec.to_builtins(self.session)
        _assign(fields, change)
        if change.path in (f"{_TRANSCRIPTION}.language", f"{_TRANSCRIPTION}.languages"):
            self._drop_other_language(fields, change.path)
        try:
            self.session = decode(msgspec.json.encode(fields), SessionConfig)
        except ServeError as error:
            self._report(change.path, error)
        else:
            self.applied.append(change)

    def _drop_other_language(self, fields: dict[str, Any], path: str) -> None:
        """`language` and `languages` are two forms of one setting, so either replaces the other."""
        other = path.removesuffix("s") if path.endswith("s") else f"{path}s"
        if not self.sets(other):
            _assign(fields, Change(other, None))

    def _report(self, path: str, error: ServeError) -> None:
        if any(_is_within(path, essential) for essential in _ESSENTIAL):
            self.errors.append(error)
        else:
            notify(f"left out {error.message}", path)


def _changes(path: str, value: Any) -> Iterator[Change]:
    """Split a value into its separate changes."""
    if path.endswith(".format") and isinstance(value, str):
        value = {"type": _BETA_FORMATS.get(value, value)}
    if path == "audio.output.voice" and isinstance(value, dict):
        value = value.get("id")
    if path not in _SECTIONS:
        yield Change(path, value)
    elif isinstance(value, dict):
        if path == _DETECTION:
            # Even an empty object turns detection on.
            yield Change(path, {})
        for name, inner in value.items():
            yield from _changes(f"{path}.{name}", inner)
    elif value is not None or path == _DETECTION:
        yield Change(path, value)


def _assign(fields: dict[str, Any], change: Change) -> None:
    """Set a value in a session's JSON. A null removes it, which restores its default."""
    *parents, name = change.path.split(".")
    for parent in parents:
        if fields[parent] is None:
            fields[parent] = {}
        fields = fields[parent]
    if change.value is None:
        fields.pop(name, None)
    elif change.path == _DETECTION and change.value == {}:
        fields[name] = fields.get(name) or {}
    else:
        fields[name] = change.value


def _is_within(path: str, section: str) -> bool:
    return path == section or path.startswith(f"{section}.")
