"""How an answer is cut up and read aloud, and how much of it counts as heard."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxserve.api.dialects.realtime.endings import sounds_finished
from mlxserve.api.dialects.realtime.history import SpokenPassage
from mlxserve.api.dialects.realtime.script import Script, without_markup

ANSWER = """# Plan

Sure, Dr. Lee can do **that**, for $3.50 in all. It takes two steps.

- Run `setup_env` first
- See [the guide](https://example.com/a_b) 🙂

  ```sh
  echo "Not this. Nor this."
  ```

| Name | Age |
|---|---|
| Ann | 3 |
"""


def passages_of(pieces):
    script = Script()
    return [passage for piece in pieces for passage in script.add(piece)] + script.finish()


@given(st.lists(st.integers(0, len(ANSWER)), max_size=60).map(sorted))
def test_the_same_words_are_spoken_however_the_text_arrives(cuts):
    pieces = [ANSWER[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    passages = passages_of(pieces)
    assert "".join(passage.written for passage in passages) == ANSWER
    assert [passage.spoken for passage in passages if passage.spoken] == [
        "Plan. Sure, Dr. Lee can do that,",
        "for $3.50 in all. It takes two steps.",
        "Run setup_env first.",
        "See the guide.",
        "Name, Age",
        "Ann, 3",
    ]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("2 * 3 and 2*3 are *both* _six_, **6**", "2 * 3 and 2*3 are both six, 6"),
        ("Go to https://www.example.com/a?b=c.", "Go to example.com."),
        ("A<br>b, if x < 3 and y > 2", "A b, if x < 3 and y > 2"),
        (r"So \(x = 2\) holds[^1] 👍🏽", "So x = 2 holds"),
        ("-5 degrees", "-5 degrees"),
    ],
)
def test_markup_is_not_read_aloud(written, said):
    assert without_markup(written) == said


def test_only_whole_words_count_as_heard():
    passage = SpokenPassage("One two three four. ", 1000, 3000, is_complete=True)
    heard = [passage.heard_by(ms) for ms in (900, 1100, 2000, 3000)]
    assert heard == ["", "", "One two ", "One two three four. "]
    assert SpokenPassage("今天天气很好", 0, 600, is_complete=True).heard_by(300) == "今天天"
    # Only its first 300 ms were ever made.
    assert SpokenPassage("One two three four.", 0, 300).heard_by(5000) == "One "


def test_a_turn_that_trails_off_is_not_finished():
    assert all(map(sounds_finished, ["What is it for?", "Take plan A.", "Guten Morgen.", "Yes"]))
    assert not any(map(sounds_finished, ["I went to the.", "Well, um", "So...", "One, two,"]))
