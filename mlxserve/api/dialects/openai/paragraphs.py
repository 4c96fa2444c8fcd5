"""A transcript as plain text, in paragraphs. The page has the same rules, in `paragraphs.js`."""

from mlxserve.protocol.transcription import Segment
from mlxserve.router.tasks.attribution import ENDS_SENTENCE

# The pause that begins a paragraph after a sentence, and the one that does so anywhere.
_PAUSE_SECONDS, _LONG_PAUSE_SECONDS = 1.5, 4.0
# A paragraph of this many characters ends with its sentence, for speakers who never pause.
_LONG_PARAGRAPH = 800


class ParagraphWriter:
    """Joins segments, with a blank line at each pause, and the name of each new speaker."""

    def __init__(self) -> None:
        self._last: Segment | None = None
        self._length = 0

    def add(self, segment: Segment) -> str:
        """Return the text that follows what has been returned so far."""
        last, self._last = self._last, segment
        if last is not None and not self._is_break(last, segment):
            self._length += len(segment.text)
            return segment.text
        text = segment.text.lstrip()
        self._length = len(text)
        if segment.speaker and (last is None or last.speaker != segment.speaker):
            text = f"{segment.speaker}: {text}"
        if last is None:
            return text
        return f"\n\n{text}"

    def _is_break(self, last: Segment, segment: Segment) -> bool:
        if segment.speaker != last.speaker:
            return True
        # Whisper's segments take in the silence around them, and its words do not.
        ended = last.words[-1].end if last.words else last.end
        began = segment.words[0].start if segment.words else segment.start
        if ENDS_SENTENCE.match(last.text):
            return began - ended >= _PAUSE_SECONDS or self._length >= _LONG_PARAGRAPH
        return began - ended >= _LONG_PAUSE_SECONDS
