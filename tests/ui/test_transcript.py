"""Speakers and paragraphs in the page's transcripts."""

import re

import msgspec
import numpy as np
from playwright.sync_api import expect

from tests.api.test_paragraphs import SEGMENTS, TEXT
from tests.support.speech import RATE, SENTENCE, spoken, with_tracks
from tests.ui.driver import reload

_AS_TEXT = "async (segments) => (await import('./ui/transcribe/paragraphs.js')).asText(segments)"


def test_a_calls_speakers_are_shown_renamed_and_saved(user):
    page = user.open("transcribe", "parakeet")
    assert page.evaluate(_AS_TEXT, msgspec.to_builtins(SEGMENTS)) == TEXT

    page.get_by_label("Say who spoke").check()
    sentence = spoken(SENTENCE)
    user.hand_over("drop", "alone.mkv", "video/webm", with_tracks((sentence, None, 0)))
    expect(page.locator("#transcribe-problem")).to_contain_text("alone.mkv: it has no channel")
    user.excuse(400)

    twice = np.concatenate([sentence, np.zeros(5 * RATE, "<i2"), sentence])
    call = with_tracks((twice, None, 0), (spoken(SENTENCE, voice="en-gb"), None, 4))
    user.hand_over("drop", "call.mkv", "video/webm", call)
    labels = page.locator("#segments .speaker:visible")
    expect(labels).to_have_text(["A", "B", "A"])
    labels.first.click()
    page.keyboard.type("<Ann>")
    page.keyboard.press("Enter")
    expect(labels).to_have_text(["<Ann>", "B", "<Ann>"])
    labels.nth(1).click()
    page.keyboard.type("Nobody")
    page.keyboard.press("Escape")

    reload(page)
    expect(labels).to_have_text(["<Ann>", "B", "<Ann>"])
    text = user.copied(user.button("Copy the text"))
    assert [part.partition(": ")[0] for part in text.split("\n\n")] == ["<Ann>", "B", "<Ann>"]
    _, subtitles = user.saved("Save as SRT")
    assert set(re.findall(r"--> .*\n(\S+): ", subtitles)) == {"<Ann>", "B"}
