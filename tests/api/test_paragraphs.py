"""Plain text's paragraphs, and speakers' names in subtitles."""

from mlxserve.api.dialects.openai.paragraphs import ParagraphWriter
from mlxserve.api.dialects.openai.subtitles import make_cues, render_subtitles
from mlxserve.protocol.transcription import Segment, Word

# The page's tests use these too.
SEGMENTS = [
    Segment(0, 2, " One."),
    Segment(3, 8, " Two.", [Word("Two.", 3, 4)]),
    Segment(8, 9, " After a pause"),
    Segment(11, 12, " for thought"),
    Segment(16, 17, "你好。"),
    Segment(17, 18, "再见。"),
    Segment(18, 19, " Hello." * 120, speaker="A"),
    Segment(19, 20, " Still me.", speaker="A"),
    Segment(20, 21, " And me.", speaker="B"),
]
TEXT = (
    "One. Two.\n\nAfter a pause for thought\n\n你好。再见。\n\n"
    f"A:{' Hello.' * 120}\n\nStill me.\n\nB: And me."
)


def test_paragraphs_begin_at_pauses_and_speakers_and_end_when_long():
    assert "".join(map(ParagraphWriter().add, SEGMENTS)) == TEXT


def test_cues_name_their_speakers_and_overlap_only_if_they_do():
    segments = [
        Segment(0, 4, "We should leave now, before it rains at all.", speaker="Ann"),
        Segment(1, 1.5, "Yes.", speaker="<Bob>\n"),
        Segment(4, 4.4, "Go.", speaker="Ann"),
        Segment(4.5, 5, "Fine.", speaker="Cy"),
    ]
    assert [cue[:3] for cue in make_cues(segments)] == [
        (0, 4, ["Ann: We should leave now,", "before it rains at all."]),
        (1, 2, ["<Bob>: Yes."]),
        (4, 4.5, ["Ann: Go."]),
        (4.5, 5.5, ["Cy: Fine."]),
    ]
    assert "\n<v &lt;Bob&gt;>&lt;Bob&gt;: Yes.\n" in render_subtitles(segments, "vtt")
