"""How text is split into the sentences that are spoken one at a time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxserve.router.tasks.sentences import MAX_BYTES, split_sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["The first one ends here.", "Does the second one end here?", "Yes!"],
        ["Hi. That was too short alone.", "This one is long enough."],
        ["We went to see Dr. Watson and J. Smith.", "It cost 3.50 at example.com today."],
        ['She turned and said "Stop there!"', "He did, at 4 p.m. sharp."],
        ["यह पहला वाक्य है।", "यह दूसरा वाक्य है।"],
        ["word " * 30 + "pause,", "word " * 40 + "end."],
    ],
)
def test_where_a_sentence_ends(sentences):
    assert list(split_sentences(" ".join(sentences))) == sentences


def test_scripts_without_spaces():
    sentences = ["今天的天气非常好。", "我们一起去公园散步吧。"]
    assert list(split_sentences("".join(sentences))) == sentences


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_line_ends_a_sentence_unless_it_was_wrapped(newline):
    text = f"A heading with no full stop\n\nThis line was wrapped by\nan editor.\n{'-' * 40}\n"
    assert list(split_sentences(text.replace("\n", newline))) == [
        "A heading with no full stop",
        "This line was wrapped by an editor.",
    ]


@given(st.lists(st.sampled_from(["a" * 90, "Word", " ", "\n", ". ", ",", "好" * 40, "。", "🙂"])))
def test_no_letter_is_lost_and_no_sentence_is_too_long(pieces):
    text = "".join(pieces)
    sentences = list(split_sentences(text))
    assert list(filter(str.isalnum, "".join(sentences))) == list(filter(str.isalnum, text))
    assert all(len(sentence.encode()) <= MAX_BYTES for sentence in sentences)
