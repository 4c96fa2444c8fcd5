"""LocalAgreement: interim text only grows, and neither loses nor repeats a word."""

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
        (" I want to go", " I wanna go home", " go home"),
        (" It costs twenty five dollars a", " It costs $25 a month", " a month"),
        (" It costs $25 every", " It costs twenty five dollars every month", " every month"),
        (" We cannot do", " We can not do that", " do that"),
        (" We can not do", " We cannot do that", " do that"),
        (" Meet John Smyth at", " Meet Jon Smith tomorrow", " tomorrow"),
        (" That is all right now", " That's alright now then", " now then"),
        (" So we", " So then we left", " then we left"),
        (" no no no", " No, no, no, no.", " no, no."),
        (" Thank you all so very much", " Do not", " Do not"),
    ],
)
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_rewording_loses_and_repeats_nothing(hypothesis, final, rest, is_cut):
    agreement = LocalAgreement()
    for _ in range(2):
        agreement.interim(hypothesis)
    assert agreement.finalize(final, is_cut) == rest


def test_words_sent_beyond_a_cut_are_not_sent_again():
    agreement = LocalAgreement()
    for _ in range(2):
        agreement.interim(" one two three four five")
    assert agreement.finalize(" one too", is_cut=True) == ""
    assert agreement.finalize(" three four five six") == " five six"


def test_a_script_without_spaces():
    agreement = LocalAgreement()
    assert [agreement.interim(text) for text in ("今日は天", "今日は天気が")] == ["", "今日は"]
