"""Nothing typed, said or saved is lost: across tabs, reloads and a server that stops."""

import json
import re
import wave

from playwright.sync_api import expect

from tests.support import media
from tests.support.server import Server, eventually
from tests.support.speech import recording
from tests.ui.driver import KEY, PHONE, babble, reload

STORED = """async ([name, store]) => {
    const done = (request) => new Promise((ok) => (request.onsuccess = () => ok(request.result)));
    const database = await done(indexedDB.open(name));
    return (await done(database.transaction(store).objectStore(store).getAll())).length;
}"""
# A tab that misses the others' news, as one does that the browser has put to sleep.
DEAF = """
    BroadcastChannel = class { postMessage() {} };
    addEventListener("storage", (event) => event.stopImmediatePropagation());
"""


def test_two_tabs_that_write_one_chat_lose_nothing(user):
    user.answer_with("Yes")
    page = user.open("chat", "talker")
    user.ask("first")
    eventually(lambda: page.evaluate(STORED, ["mlxserve", "chats"]))
    other = user.another_tab(page.url, DEAF)
    expect(other.page.get_by_role("article")).to_have_count(2)

    user.ask("from here")
    user.box.fill("drafted here")
    user.hand_over("drop", "a.png", "image/png", media.encoded(media.noise(1)))
    expect(user.button("Remove a.png")).to_be_visible()
    reload(page)
    other.ask("from there")
    expect(other.box).to_have_value("drafted here")
    reload(page)
    expect(page.locator(".bubble")).to_have_text(["first", "from there"])
    user.button("Previous version").click()
    expect(page.locator(".bubble")).to_have_text(["first", "from here"])
    expect(page.get_by_role("img", name="a.png")).to_have_js_property("naturalWidth", 48)

    # The other tab has not heard of the deletion when it writes.
    page.locator("#chats li.row").hover()
    user.button("Delete first").click()
    expect(user.button("Undo")).to_be_visible()
    other.box.fill("still typing")
    expect(other.page.get_by_role("article")).to_have_count(0)
    expect(other.box).to_have_value("still typing")
    eventually(lambda: page.evaluate(STORED, ["mlxserve", "chats"]))
    reload(page)
    expect(page.locator("#chats a")).to_have_text(["Draft: still typing"])


def test_two_drafts_of_one_message_are_both_kept(user):
    page = user.open("chat", "talker")
    user.box.fill("Dear")
    eventually(lambda: page.evaluate(STORED, ["mlxserve", "chats"]))
    other = user.another_tab(page.url, DEAF)
    expect(other.box).to_have_value("Dear")
    user.box.fill("Dear Ann")
    other.box.fill("Dear Bob")
    reload(other.page)
    both = re.compile("^(Dear Ann\nDear Bob|Dear Bob\nDear Ann)$")
    reload(page)
    expect(user.box).to_have_value(both)


def test_another_tab_follows_an_answer_and_can_stop_it_or_delete_its_chat(user):
    page = user.open("chat", "talker")
    page.route("**/chat/completions", lambda route: None)
    answer = user.send("Take your time")
    other = user.another_tab(page.url.partition("#")[0])
    other.page.get_by_role("link", name="Take your time").click()
    other.box.fill("meanwhile")
    expect(user.box).to_have_value("meanwhile")
    with page.expect_event("requestfailed"):
        other.button("Stop").click()
    expect(answer.locator(".ending")).to_have_text("Stopped")

    other.box.fill("")
    expect(user.box).to_have_value("")
    user.button("Retry").click()
    expect(other.button("Stop")).to_be_visible()
    other.page.locator("#chats li.row").hover()
    with page.expect_event("requestfailed"):
        other.button("Delete Take your time").click()
    reload(page)
    expect(page.locator("#chats")).to_have_text("Your chats are kept here, in this browser.")


def test_an_edit_and_a_draft_outlast_another_chat_and_a_reload(user):
    user.answer_with("Yes")
    page = user.open("chat", "talker")
    user.ask("first")
    user.button("Edit").click()
    editor = page.get_by_label("Edited message")
    editor.fill("second thoughts")
    user.button("New chat").click()
    expect(editor).to_be_hidden()
    user.box.fill("not sent")
    reload(page)
    expect(user.box).to_have_value("not sent")
    page.get_by_role("link", name="first").click()
    expect(editor).to_have_value("second thoughts")
    editor.press("Enter")
    expect(page.locator(".bubble")).to_have_text("second thoughts")
    user.button("Previous version").click()
    expect(page.locator(".bubble")).to_have_text("first")


def test_a_double_tap_deletes_one_chat_or_transcript_and_names_it(visit):
    user = visit(**PHONE)
    user.answer_with("Yes")
    page = user.open("chat", "talker")
    for text in "one", "two", "three":
        user.box.fill(text)
        user.button("Send").tap()
        expect(page.locator(".answer")).to_have_text("Yes")
        user.button("Chats").tap()
        user.button("New chat").tap()
    user.button("Chats").tap()
    user.double_tap(user.button("Delete three"))
    expect(page.locator(".toast span")).to_have_text(["Deleted “three”"])
    expect(page.locator("#chats a")).to_have_text(["two", "one"])

    user.keep_transcripts("c.wav", "b.wav", "a.wav")
    user.double_tap(user.button("Delete the transcript"))
    expect(page.locator(".toast span")).to_have_text(["Deleted “c.wav”"])
    expect(page.locator("#transcripts option")).to_have_text(["b.wav", "a.wav"])


def test_deletions_are_undone_in_any_order(user):
    user.answer_with("Yes")
    page = user.open("chat", "talker")
    for text in "Q1", "Q2", "Q3":
        user.ask(text)
    for _ in range(2):
        user.button("Delete from here").last.press("Enter")
    user.button("Delete Q1").press("Enter")
    expect(user.button("Undo")).to_have_count(3)
    for _ in range(3):
        user.button("Undo").first.press("Enter")
    page.get_by_role("link", name="Q1").click()
    reload(page)
    expect(page.locator(".bubble")).to_have_text(["Q1", "Q2", "Q3"])
    expect(page.locator(".versions")).to_have_count(0)


def test_a_chat_is_sent_with_the_settings_that_it_shows(user):
    def system_prompt():
        return user.asked[-1]["messages"][0]["content"]

    user.answer_with("Yes")
    page = user.open("chat", "talker")
    other = user.another_tab(page.url)
    other.set({"System prompt": "Theirs", "JSON schema": '{"type": "object"}'})
    user.ask("first")
    assert (system_prompt(), "response_format" in user.asked[-1]) == ("first", False)

    user.button("New chat").click()
    expect(page.get_by_role("article")).to_have_count(0)
    user.box.fill("a draft")
    user.set({"System prompt": "The draft's"})
    page.get_by_role("link", name="first").click()
    expect(page.get_by_role("article")).to_have_count(2)
    user.set({"System prompt": "The first's"})
    reload(page)
    page.get_by_role("link", name="Draft: a draft").click()
    expect(user.box).to_have_value("a draft")
    user.ask("a draft")
    assert system_prompt() == "The draft's"


def test_a_reload_asks_before_it_ends_the_transcription_of_a_file(user):
    page = user.open("transcribe", "parakeet")
    page.route("**/audio/transcriptions", lambda route: None)
    page.get_by_label("Words to expect").click()
    user.hand_over("drop", "a.wav", "audio/wav", recording(babble(0.3)))
    expect(page.locator("#progress")).to_have_text("Transcribing a.wav…")
    with page.expect_event("dialog") as asked:
        page.evaluate("setTimeout(() => location.reload())")
    assert asked.value.type == "beforeunload"
    expect(page.locator("#progress")).to_have_text("Transcribing a.wav…")
    user.faults.remove("a dialog: ")


def test_what_the_last_release_left_outside_its_database_is_taken_in(user):
    question = {"id": "m", "parent": None, "role": "user", "text": "Hello", "files": []}
    chat = {"id": "c", "title": "Old", "updated": 0, "revision": 3, "leaf": "m"}
    left = {
        "unsaved": [chat | {"messages": [question], "draft": {"text": "and", "files": []}}],
        "transcript": {"name": "old.wav", "segments": [{"start": 0, "end": 1, "text": "Hi"}]},
    }
    page = user.open("models")
    for name, value in left.items():
        page.evaluate("([k, v]) => (localStorage[k] = v)", [f"mlxserve.{name}", json.dumps(value)])
    reload(page)
    page.wait_for_function("() => !/mlxserve.(unsaved|transcript)/.test(Object.keys(localStorage))")
    reload(page)
    user.open("chat/c")
    expect(page.locator(".bubble")).to_have_text("Hello")
    expect(user.box).to_have_value("and")
    expect(user.open("transcribe").locator("#segments p")).to_have_text("Hi")


def test_forgetting_the_key_reaches_every_tab(user):
    page = user.open("chat")
    other = user.another_tab(page.url)
    expect(other.page.locator("#chat-model")).to_contain_text("talker")
    user.button("Forget the key").click()
    expect(other.page.get_by_role("dialog")).to_be_visible()
    with other.page.expect_response("**/models") as asked:
        reload(other.page)
    assert asked.value.status == 401
    other.page.get_by_label("API key").fill(KEY)
    other.page.keyboard.press("Enter")
    expect(other.page.locator("#chat-model")).to_contain_text("talker")
    # It would ask again at any moment.
    page.close()
    user.excuse(401)


def test_transcripts_of_two_tabs_are_kept_and_undo_brings_back_the_player(user):
    page = user.open("transcribe", "parakeet")
    other = user.another_tab(page.url)
    for tab, name in [(other, "theirs.wav"), (user, "mine.wav")]:
        expect(tab.button("Choose a file")).to_be_enabled()
        tab.hand_over("drop", name, "audio/wav", recording(babble(0.3)))
        expect(tab.page.locator("#transcript-name")).to_have_text(name)
    user.button("Delete the transcript").click()
    expect(page.locator("#transcript-name")).to_have_text("theirs.wav")
    user.button("Undo").click()
    expect(page.locator("#transcript-name")).to_have_text("mine.wav")
    expect(page.locator("#player")).to_be_visible()
    reload(other.page)
    expect(other.page.locator("#transcripts option")).to_have_text(["mine.wav", "theirs.wav"])
    expect(other.page.locator("#transcript-name")).to_have_text("theirs.wav")


def test_a_double_click_on_stop_keeps_the_speech(user):
    page = user.open("transcribe", "parakeet")
    user.button("Record").click()
    expect(page.locator("#segments li")).not_to_have_count(0)
    user.button("Stop").dblclick()
    expect(user.button("Record")).to_be_visible()
    expect(page.locator("#segments p").first).to_have_text(re.compile(r"\w"))
    expect(page.locator("#unfinished")).to_be_hidden()
    # Once it is transcribed, speech is not left in the browser.
    eventually(lambda: page.evaluate(STORED, ["mlxserve.transcripts", "sound"]) == 0)


def test_a_server_that_stops_loses_no_speech_and_no_answer(visit, models, tmp_path):
    def pieces():
        return page.evaluate(STORED, ["mlxserve.transcripts", "sound"])

    for name in ("parakeet", "llama"):
        (tmp_path / name).symlink_to(models / name)
    served = "--models-dir", tmp_path
    with Server(*served) as server:
        user = visit(at=server)
        user.answer_with("It is **4**.")
        page = user.open("chat", "llama")
        expect(user.ask("2+2?").locator("strong")).to_have_text("4")
        user.open("transcribe", "parakeet")
        user.button("Record").click()
        expect(page.locator("#segments li")).not_to_have_count(0)
    expect(page.locator("#progress")).to_contain_text("Still recording")
    before = pieces()
    eventually(lambda: pieces() > before)
    user.button("Stop").click()
    expect(page.locator("#offline")).to_contain_text("The server cannot be reached")
    page.get_by_role("link", name="Models").click()
    expect(page.locator(".model .state")).to_have_text(["Offline"] * 2)
    expect(page.locator(".model").get_by_role("button", name=re.compile("oad"))).to_have_count(0)
    page.get_by_role("link", name="Chat").click()
    expect(user.ask("Again?")).to_contain_text("It is **4**.")

    with Server(*served, "--port", server.http.base_url.port):
        expect(page.locator(".answer strong")).to_have_count(2)
        page.get_by_role("link", name="Transcribe").click()
        reload(page)
        with page.expect_download() as download:
            user.button("Save the sound").click()
        with wave.open(str(download.value.path())) as sound:
            # A piece is a tenth of a second.
            assert sound.getnframes() / sound.getframerate() > before / 10
        user.button("Transcribe it").click()
        expect(page.locator("#unfinished")).to_be_hidden()
        expect(page.locator("#segments p").first).to_have_text(re.compile(r"\w"))
        page.close()
    user.faults[:] = [fault for fault in user.faults if not re.search("net::ERR_|503", fault)]
