"""Talking on the page, with a microphone that babbles for a second in every two."""

import json
import re

from playwright.sync_api import expect

from tests.ui.driver import reload


def test_a_talk_is_shown_cut_to_what_was_heard_and_kept_as_a_chat(user):
    sent, received = [], []

    def listen(socket):
        socket.on("framesent", lambda frame: sent.append(json.loads(frame)))
        socket.on("framereceived", lambda frame: received.append(json.loads(frame)))

    def of(events, ending):
        return [event for event in events if event["type"].endswith(ending)]

    user.page.on("websocket", listen)
    # The fake microphone never stops, so the test mutes it to let an answer through.
    user.page.add_init_script("""const open = navigator.mediaDevices.getUserMedia;
        navigator.mediaDevices.getUserMedia = async (wanted) => {
            const audio = { echoCancellation: false, noiseSuppression: false };
            const stream = await open.call(navigator.mediaDevices, { audio });
            Object.assign(window, { wanted, track: stream.getAudioTracks()[0] });
            return stream;
        };""")
    page = user.open("chat", "talker")
    user.answer_with("Typed answer.")
    user.ask("Typed question")
    user.button("Talk").click()
    questions = page.get_by_role("article", name="You")
    answers = page.get_by_role("article", name="Answer")
    expect(questions.nth(1)).to_have_text(re.compile(r"\w"))
    page.evaluate("track.enabled = false")
    assert page.evaluate("wanted.audio.echoCancellation")
    earlier = [event["item"]["content"][0]["text"] for event in of(sent, "item.create")]
    assert earlier == ["Typed question", "Typed answer."]

    expect(page.locator("#talk-bar")).to_contain_text("Speaking")
    expect(answers.last).to_contain_text("Plan")
    spoken_over = answers.nth(answers.count() - 1)
    page.evaluate("track.enabled = true")
    expect(spoken_over.locator(".ending")).to_have_text("Stopped")
    while not of(received, "item.retrieved"):
        page.wait_for_timeout(50)
    user.button("End the talk").click()
    expect(user.button("Talk")).to_be_focused()
    assert page.evaluate("track.readyState") == "ended"
    expect(page.locator("#composer-problem")).to_be_hidden()

    heard = of(received, "item.retrieved")[-1]["item"]["content"][0]["transcript"]
    first_turn = next(text for event in of(received, ".completed") if (text := event["transcript"]))
    reload(page)
    expect(questions.nth(1).locator(".bubble")).to_have_text(first_turn)
    kept = user.saved("Save as Markdown")[1]
    assert heard in kept
    assert "alert(3)" not in kept
