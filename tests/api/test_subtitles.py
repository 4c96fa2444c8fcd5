"""How a transcript is cut into cues, and the route that does it for the page."""

import itertools
import random

import pytest

from mlxserve.api.dialects.openai.subtitles import make_cues, render_subtitles
from mlxserve.protocol.transcription import Segment, Word

SPEECH = (
    "And so my fellow Americans, ask not what your country can do for you, "
    "ask what you can do for your country."
)


def timed(text, starts, seconds=0.3):
    words = [
        Word(w, start, start + seconds) for w, start in zip(text.split(), starts, strict=False)
    ]
    return Segment(words[0].start, words[-1].end, " " + text, words)


def lines(text, seconds=5):
    return [cue.lines for cue in make_cues([Segment(0, seconds, text)])]


def test_cues_break_at_punctuation_and_start_with_their_first_word():
    # The speaker is slow at first, so an even share of the time would be wrong.
    segment = timed(SPEECH, itertools.chain([0, 1, 2, 3, 4], itertools.count(5, 0.25)), 0.25)
    assert render_subtitles([segment], "srt") == (
        "1\n00:00:00,000 --> 00:00:04,250\nAnd so my fellow Americans,\n\n"
        "2\n00:00:05,000 --> 00:00:07,250\nask not what your country can do for you,\n\n"
        "3\n00:00:07,250 --> 00:00:09,250\nask what you can do for your country.\n\n"
    )


def test_no_cue_spans_a_long_pause_and_a_short_one_stays_to_be_read():
    cues = make_cues([timed("And the winner is Ann.", [0, 0.5, 1, 1.5, 5], 0.5)])
    assert list(cues) == [(0, 2, ["And the winner is"], ""), (5, 6, ["Ann."], "")]


def test_text_with_no_word_times_shares_its_segment():
    first, second = make_cues([Segment(10, 20, SPEECH)])
    assert first.lines == [
        "And so my fellow Americans,",
        "ask not what your country can do for you,",
    ]
    assert (first.start, second.start, second.end) == pytest.approx((10, 16.6, 20), abs=0.1)
    # A few words in a window of silence stay together.
    assert lines("Hello there.", seconds=30) == [["Hello there."]]


def test_each_script_breaks_where_it_may():
    chinese = "今天我们要谈一谈计算机的历史和发展，如果有任何问题请随时告诉我们。"  # noqa: RUF001
    assert lines(chinese) == [[chinese[:18], chinese[18:]]]
    assert lines("あ" * 11 + "ょ。「" + "い" * 10) == [["あ" * 11 + "ょ。", "「" + "い" * 10]]
    french = "Voulez-vous vraiment partir ?", "« Oui » répondit-elle aussitôt."
    assert lines(" ".join(french)) == [list(french)]
    assert lines("ก็" * 50) == [["ก็" * 40, "ก็" * 10]]


def test_any_transcript_keeps_its_text_within_the_limits():
    rng = random.Random(0)
    vocabulary = [
        *SPEECH.split(),
        "x" * 90,
        "日本語。",
        "«",
        "?",
        "(",
        "\n",
        "e\u0301",
        "\u0301",
        "🙂",
    ]
    for _ in range(200):
        segments, clock = [], 0
        for _ in range(3):
            text = " ".join(rng.choices(vocabulary, k=rng.randrange(40)))
            gaps = rng.choices([0, 0.1, 0.5, 2], [4, 8, 8, 1], k=len(text.split()) + 1)
            times = list(itertools.accumulate(gaps, initial=clock))
            words = map(Word, text.split(), times, times[1:])
            kept = rng.choice([0, 0.8, 1])
            words = [word for word in words if rng.random() < kept]
            segments.append(Segment(clock, clock := times[-1], text, words))
        cues = list(make_cues(segments))
        shown = [line for cue in cues for line in cue.lines]
        assert "".join("".join(shown).split()) == "".join("".join(s.text for s in segments).split())
        assert all(line == line.strip() and 0 < len(line) <= 50 for line in shown)
        assert all(len(cue.lines) <= 2 and 0.19 < cue.end - cue.start < 7.01 for cue in cues)
        assert all(cue.end <= after.start for cue, after in itertools.pairwise(cues))


def test_the_route_formats_a_transcript_and_escapes_its_markup(server):
    def post(segment, **options):
        return server.http.post("/v1/audio/subtitles", json={"segments": [segment]} | options)

    segment = {"start": 3599.9996, "end": 3601.5, "text": " <b> & -->\n\nx"}
    assert post(segment).text == "1\n01:00:00,000 --> 01:00:01,500\n<b> & → x\n\n"
    vtt = post(segment, response_format="vtt")
    assert vtt.text == "WEBVTT\n\n01:00:00.000 --> 01:00:01.500\n&lt;b&gt; &amp; --&gt; x\n\n"
    assert vtt.headers["content-type"].startswith("text/vtt")
    for change in ({"start": -1}, {"end": 1e308}, {"text": None}):
        refusal = post(segment | change)
        assert refusal.status_code == 400
        assert "segments[0]" in refusal.json()["error"]["message"]
