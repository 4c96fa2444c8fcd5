"""Chooses which of a file's audio tracks are heard."""

from typing import NamedTuple

import av
from av.stream import Disposition

from mlxserve.protocol.errors import ServeError

# A commentary, or a description of the picture, talks over a copy of the main track.
_VOICE_OVER = Disposition.comment | Disposition.visual_impaired

_TRACK_OPTION = "with --track, or with `track` in a request"


class TrackChoice(NamedTuple):
    """The tracks that are mixed, and a notice for each reason that others are left out."""

    heard: list[av.AudioStream]
    notices: list[str]


def choose_tracks(tracks: list[av.AudioStream], wanted: int | None) -> TrackChoice:
    """Choose the track numbered `wanted`, from 1, or else all that belong with the default one.

    A screen recording or a podcast has a track for each source, while a film has one for each
    language.
    """
    if wanted is not None:
        if wanted > len(tracks):
            raise ServeError(f"`track` is {wanted}, and it has {len(tracks)} audio track(s)")
        if not tracks[wanted - 1].codec_context:
            raise ServeError(f"its audio track {wanted} is in a codec that has no decoder")
        return TrackChoice([tracks[wanted - 1]], [])

    # An iPhone's spatial audio has no decoder, and comes beside a track that has.
    usable = [track for track in tracks if track.codec_context]
    # The default track comes first, so it decides the language if it has one.
    usable.sort(key=lambda track: Disposition.default not in track.disposition)
    language = next(filter(None, map(_language, usable)), None)
    heard = usable[:1] + [
        track
        for track in usable[1:]
        if _language(track) in (None, language) and not track.disposition & _VOICE_OVER
    ]

    names = {track.index: _name(number, track) for number, track in enumerate(tracks, 1)}
    undecodable = [names[track.index] for track in tracks if track not in usable]
    alternatives = [names[track.index] for track in usable if track not in heard]
    notices = []
    if undecodable:
        notices.append(f"left out audio {', '.join(undecodable)}: there is no decoder")
    if alternatives:
        cause = f"{names[heard[0].index]} was heard instead. Choose another by its number"
        notices.append(f"left out audio {', '.join(alternatives)}: {cause}, {_TRACK_OPTION}")
    return TrackChoice(heard, notices)


def _language(track: av.AudioStream) -> str | None:
    tag = (track.language or "und").lower()
    if tag == "und":
        return None
    return tag[:12]


def _name(number: int, track: av.AudioStream) -> str:
    language = _language(track)
    if language is None:
        return f"track {number}"
    return f"track {number} ({language})"
