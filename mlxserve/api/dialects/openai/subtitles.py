"""Subtitles: cuts a transcript into cues that a player shows well, as SubRip or WebVTT.

The API, the command and the page all get theirs from here.
"""

import html
import itertools
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import regex

from mlxserve.protocol.transcription import Segment
from mlxserve.router.tasks.attribution import ENDS_SENTENCE

SubtitleFormat = Literal["srt", "vtt"]

# A cue has at most two lines of this many columns. A Chinese character takes two.
LINE_WIDTH = 42
MAX_CUE_SECONDS = 7.0
# A shorter cue stays on the screen this long, if the next one leaves room.
_READING_SECONDS = 1.0
# And at least this long, since models also give words no duration at all.
_MIN_CUE_SECONDS = 0.2
# No cue spans a longer pause, or it would give away words before they are said.
_PAUSE_SECONDS = 1.5
# Slow speech. Text with no word times is not stretched beyond it, over a silence that follows.
_SECONDS_PER_COLUMN = 0.2
# The most of a line that a speaker's name takes from the text. A longer name overhangs.
_MAX_LABEL_WIDTH = LINE_WIDTH // 2
# How far from the middle a break may move to follow punctuation, as a share of the whole width.
_SENTENCE_BONUS, _CLAUSE_BONUS = 0.3, 0.2

# The text between two places where a line may break, with the space after it.
_UNIT = regex.compile(
    r"""
    (?: « [ ]? | \p{Ps} ){0,3}                  # Opening marks stay with what follows.
    (?: (?= \p{lb=ID} ) \X                      # Chinese and Japanese break between characters,
      | (?: (?! [ ] | \p{lb=ID} | [「『（] ) \X ){1,40}   # other text at spaces, if it has any.
      | \X )
    (?: [ ]? [\p{lb=EX}\p{lb=CL}\p{lb=NS}\p{lb=CJ}»:;] ){0,3}   # These never start a line.
    [ ]?
    """,  # noqa: RUF001
    regex.VERBOSE,
)
_ENDS_CLAUSE = regex.compile(r"(?r)[\p{Terminal_Punctuation}—][\p{Pe}\p{Pf}\"' ]*$")


class Cue(NamedTuple):
    """Lines of text, and the seconds between which they are shown."""

    start: float
    end: float
    lines: list[str]
    # Who says it, if that is known. The first line then begins with the name.
    speaker: str = ""


class _Unit(NamedTuple):
    """A word, or whatever else no break may divide, and when it is said."""

    text: str
    start: float
    end: float


def render_subtitles(segments: Iterable[Segment], format: SubtitleFormat) -> str:
    """Return the text of a subtitle file."""
    blocks = []
    if format == "vtt":
        blocks.append("WEBVTT")
    for number, cue in enumerate(make_cues(segments), start=1):
        if format == "vtt":
            blocks.append(_vtt_block(cue))
        else:
            blocks.append(_srt_block(number, cue))
    return "".join(f"{block}\n\n" for block in blocks)


def _vtt_block(cue: Cue) -> str:
    # WebVTT reads `<` and `&` as markup.
    text = html.escape("\n".join(cue.lines), quote=False)
    if cue.speaker:
        # Players show no voice tag, so the name is in the text too.
        text = f"<v {html.escape(cue.speaker, quote=False)}>{text}"
    return f"{_timestamp(cue.start, '.')} --> {_timestamp(cue.end, '.')}\n{text}"


def _srt_block(number: int, cue: Cue) -> str:
    # An arrow would start another cue.
    text = "\n".join(cue.lines).replace("-->", "→")
    return f"{number}\n{_timestamp(cue.start, ',')} --> {_timestamp(cue.end, ',')}\n{text}"


def make_cues(segments: Iterable[Segment]) -> Iterator[Cue]:
    """Yield cues in order. None spans two segments, and only different speakers' overlap."""
    cues: list[Cue] = []
    for segment in segments:
        speaker = " ".join((segment.speaker or "").split())
        for phrase in _phrases(segment):
            cues += _split(phrase, speaker)
    if any(cue.speaker for cue in cues):
        cues.sort(key=lambda cue: cue.start)
    # By speaker, when their last cue ends.
    clocks: dict[str, float] = {}
    for cue, following in itertools.zip_longest(cues, cues[1:]):
        start = max(cue.start, clocks.get(cue.speaker, 0.0))
        end = min(max(cue.end, start + _READING_SECONDS), start + MAX_CUE_SECONDS)
        if following is not None and following.speaker == cue.speaker:
            end = min(end, following.start)
        elif following is not None:
            end = min(end, max(following.start, cue.end))
        clocks[cue.speaker] = max(end, start + _MIN_CUE_SECONDS)
        yield Cue(start, clocks[cue.speaker], cue.lines, cue.speaker)


def _phrases(segment: Segment) -> list[list[_Unit]]:
    """Cut a segment into timed units, and group those that no long pause divides."""
    text = " ".join(segment.text.split())
    times = _time_characters(text, segment)
    phrases: list[list[_Unit]] = []
    for match in _UNIT.finditer(text):
        first = match.start()
        last = first + len(match[0].removesuffix(" ")) - 1
        unit = _Unit(match[0], times[first][0], times[last][1])
        if not phrases or unit.start - phrases[-1][-1].end > _PAUSE_SECONDS:
            phrases.append([])
        phrases[-1].append(unit)
    return phrases


def _time_characters(text: str, segment: Segment) -> list[tuple[float, float]]:
    """Each character's start and end: from its word's times, or else spread evenly."""
    times: list[tuple[float, float]] = []

    def spread(until: int, start: float, end: float) -> None:
        count = until - len(times)
        step = (end - start) / max(count, 1)
        times.extend((start + step * index, start + step * (index + 1)) for index in range(count))

    clock = segment.start
    for word in segment.words:
        spelled = word.word.strip()
        # A word is missing if the text has been corrected since.
        position = text.find(spelled, len(times), len(times) + len(spelled) + LINE_WIDTH)
        if spelled and position >= 0:
            spread(position, clock, word.start)
            spread(position + len(spelled), word.start, word.end)
            clock = word.end
    slowest = clock + _width(text[len(times) :]) * _SECONDS_PER_COLUMN
    spread(len(text), clock, min(segment.end, slowest))
    return times


def _split(units: list[_Unit], speaker: str) -> Iterator[Cue]:
    """Halve a phrase until each part fits one cue."""
    start, end = units[0].start, units[-1].end
    label = f"{speaker}: " if speaker else ""
    lines = _wrap(units, indent=min(_width(label), _MAX_LABEL_WIDTH))
    if len(units) == 1 or (lines and end - start <= MAX_CUE_SECONDS):
        first, *rest = lines or [_join(units)]
        yield Cue(start, end, [label + first, *rest], speaker)
    else:
        index = _ranked_breaks(units)[0]
        yield from _split(units[:index], speaker)
        yield from _split(units[index:], speaker)


def _wrap(units: list[_Unit], indent: int) -> list[str] | None:
    """Lay units out on one line or two, or return None if they need more."""
    whole = _join(units)
    width = indent + _width(whole)
    if width <= LINE_WIDTH:
        return [whole]
    if width <= 2 * LINE_WIDTH + 1:
        for index in _ranked_breaks(units):
            first, second = _join(units[:index]), _join(units[index:])
            if max(indent + _width(first), _width(second)) <= LINE_WIDTH:
                return [first, second]
    return None


def _ranked_breaks(units: list[_Unit]) -> list[int]:
    """The indexes to break before, best first: near the middle, and after punctuation."""
    widths = list(itertools.accumulate(_width(unit.text) for unit in units))

    def cost(index: int) -> float:
        imbalance = abs(widths[index - 1] / max(widths[-1], 1) - 0.5)
        before = units[index - 1].text
        if ENDS_SENTENCE.match(before):
            return imbalance - _SENTENCE_BONUS
        if _ENDS_CLAUSE.match(before):
            return imbalance - _CLAUSE_BONUS
        return imbalance

    return sorted(range(1, len(units)), key=cost)


def _join(units: list[_Unit]) -> str:
    return "".join(unit.text for unit in units).rstrip()


def _width(text: str) -> int:
    """The columns that text takes: two for a wide character, and none for a combining mark."""
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
        if unicodedata.category(character) != "Mn"
    )


def _timestamp(time: float, point: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds:03}"
