"""Giving words to speakers: by a model's turns, and by the channel that they came from."""

from mlxserve.protocol.parts import ChannelTurn
from mlxserve.protocol.transcription import RATE, Segment, Word
from mlxserve.router.tasks.attribution import Timeline, speaker_label
from mlxserve.router.tasks.channel_turns import TurnStream


def timeline(*turns):
    return Timeline(Segment(start, end, "", speaker=speaker) for speaker, start, end in turns)


def said(text, words=None):
    """A segment with a word in each half second."""
    timed = [Word(word, at / 2, at / 2 + 0.5) for at, word in enumerate(words or text.split())]
    return Segment(0, timed[-1].end, text, timed)


def parts(turns, segment):
    return [(part.speaker, part.text) for part in turns.attribute(segment)]


def test_a_segment_is_split_where_the_speaker_changes():
    segment = said(" Shall we begin? Yes. Well then we will go on")
    turns = timeline(("a", 0, 1.5), ("b", 1.5, 2), ("a", 2, 3.5), ("b", 3.5, 5))
    assert parts(turns, segment) == [
        ("a", " Shall we begin?"),
        ("b", " Yes."),
        ("a", " Well then we"),
        ("b", " will go on"),
    ]
    assert [(part.start, part.end) for part in turns.attribute(segment)][1] == (1.5, 2)


def test_a_word_that_is_timed_early_stays_with_its_sentence():
    turns = timeline(("a", 0, 1.9), ("b", 1.9, 4))
    assert parts(turns, said(" Shall we begin? I think we should.")) == [
        ("a", " Shall we begin?"),
        ("b", " I think we should."),
    ]


def test_text_without_spaces_is_split_whole():
    segment = said("你好。再见。", ["你", "好。", "再", "见。"])
    assert parts(timeline(("a", 0, 1), ("b", 1, 2)), segment) == [("a", "你好。"), ("b", "再见。")]


def test_words_outside_every_turn_go_to_the_nearest():
    turns = timeline(("a", 0, 20), ("b", 1, 2), ("b", 30, 31))
    assert [turns.speaker_at(time, time + 1) for time in (21, 28, 40)] == ["a", "b", "b"]
    assert timeline().speaker_at(0, 1) is None


def test_an_interjection_is_no_change_of_speaker():
    turns = timeline(("a", 0, 5), ("b", 2, 2.4), ("a", 6, 9), ("b", 10, 12), ("a", 11.5, 15))
    assert turns.changes() == [9.5, 11.75]


def test_labels_go_on_past_z():
    assert [speaker_label(index) for index in (0, 25, 26)] == ["A", "Z", "A2"]


def test_a_remark_during_a_long_turn_comes_in_its_place():
    def turn(speaker, start, end):
        return ChannelTurn(b"", speaker, start * RATE, end * RATE, start * RATE, end * RATE)

    stream = TurnStream([turn(0, 10, 30), turn(1, 15, 17), turn(1, 31, 33)], {0: "A", 1: "B"})
    assert stream.cuts == [20 * RATE, 22 * RATE, 24 * RATE]
    batches = [
        stream.take([Segment(0, 9, "one"), Segment(10, 20, "three")]),
        stream.take([Segment(20, 22, "two")]),
        stream.take([Segment(22, 24, "four")]),
        stream.finish(),
    ]
    assert [[(each.speaker, each.start, each.text) for each in batch] for batch in batches] == [
        [("A", 10, "one")],
        [("B", 15, "two")],
        [("A", 20, "three"), ("B", 31, "four")],
        [],
    ]
