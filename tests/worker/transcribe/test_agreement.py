import pytest

from mlxserve.worker.transcribe.agreement import Agreement


def test_only_what_two_passes_agree_on_is_sent():
    agreement = Agreement()
    guesses = [
        " Ask nut",
        " Ask not what you",
        " ask not, what your count",
        " Ask not what your country",
    ]
    assert [agreement.guess(each) for each in guesses] == ["", " Ask", " not, what", " your"]
    assert agreement.settle(" Ask not what your country can do.") == " country can do."


def test_a_last_pass_that_words_the_start_otherwise_doubles_nothing():
    agreement = Agreement()
    for _ in range(2):
        agreement.guess(" it is an ill disposed young man who")
    assert agreement.settle(" It's an ill-disposed young man who came.") == " who came."


@pytest.mark.parametrize(
    ("guessed", "settled", "rest"),
    [
        (" So um we need", " So we need five", " need five"),
        (" I want to go home", " I wanna go home now", " home now"),
        (
            " It costs twenty five dollars a month",
            " It costs $25 a month per user",
            " month per user",
        ),
        (" Thank you all so very much", " Do not", " Do not"),
    ],
)
def test_a_rewording_loses_nothing(guessed, settled, rest):
    agreement = Agreement()
    for _ in range(2):
        agreement.guess(guessed)
    assert agreement.settle(settled) == rest


def test_words_sent_beyond_a_cut_are_not_sent_again():
    agreement = Agreement()
    for _ in range(2):
        agreement.guess(" one two three four five")
    assert agreement.settle(" one two") == ""
    assert agreement.settle(" three four five six") == " five six"


def test_a_script_without_spaces():
    agreement = Agreement()
    assert [agreement.guess(each) for each in ("今日は天", "今日は天気が")] == ["", "今日は"]
