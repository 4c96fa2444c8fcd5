"""LocalAgreement: interim text only grows, and loses no word."""

import pytest

from mlxserve.worker.tasks.transcribe.agreement import LocalAgreement


def test_only_what_two_passes_agree_on_is_sent():
    agreement = LocalAgreement()
    hypotheses = [
        " Ask nut",
        " Ask not what you",
        " ask not, what your count",
        " Ask not what your country",
    ]
    assert [agreement.interim(text) for text in hypotheses] == ["", " Ask", " not, what", " your"]
    assert agreement.finalize(" Ask not what your country can do.") == " country can do."


def test_a_last_pass_that_words_the_start_otherwise_doubles_nothing():
    agreement = LocalAgreement()
    for _ in range(2):
        agreement.interim(" it is an ill disposed young man who")
    assert agreement.finalize(" It's an ill-disposed young man who came.") == " who came."


@pytest.mark.parametrize(
    ("hypothesis", "final", "rest"),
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
def test_a_rewording_loses_nothing(hypothesis, final, rest):
    agreement = LocalAgreement()
    for _ in range(2):
        agreement.interim(hypothesis)
    assert agreement.finalize(final) == rest


def test_words_sent_beyond_a_cut_are_not_sent_again():
    agreement = LocalAgreement()
    for _ in range(2):
        agreement.interim(" one two three four five")
    assert agreement.finalize(" one two") == ""
    assert agreement.finalize(" three four five six") == " five six"


def test_a_script_without_spaces():
    agreement = LocalAgreement()
    assert [agreement.interim(text) for text in ("今日は天", "今日は天気が")] == ["", "今日は"]
