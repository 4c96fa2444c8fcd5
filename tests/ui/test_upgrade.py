"""What any release's page stored in a browser opens whole in today's page."""

import base64

from playwright.sync_api import expect

from tests.support.media import encoded, noise
from tests.support.server import Server
from tests.support.speech import recording
from tests.ui.driver import Visitor, babble, reload

PICTURE = encoded(noise(0))


def ask(page, question):
    """Send a message, wait for its answer, and return the body of the request."""
    answers = page.get_by_role("article", name="Answer")
    earlier = answers.count()
    box = page.get_by_role("textbox", name="Message", exact=True)
    box.fill(question)
    with page.expect_request("**/chat/completions") as sent:
        box.press("Enter")
    expect(answers.nth(earlier)).to_have_attribute("aria-busy", "false")
    return sent.value.post_data_json


def test_a_chat_keeps_its_messages_files_and_settings(browser, each_release, models):
    with browser.new_context(reduced_motion="reduce") as profile:
        profile.set_default_timeout(60_000)
        with (
            Server("-m", models / "qwen3-vl", PYTHONPATH=each_release) as old,
            profile.new_page() as page,
        ):
            page.goto(f"{old.url}/#chat")
            page.get_by_role("combobox", name="Model").select_option("qwen3-vl")
            page.get_by_role("button", name="Settings", exact=True).click()
            settings = {"System prompt": "Be brief.", "Temperature": "0", "Token limit": "4"}
            for label, value in settings.items():
                page.locator("#settings").get_by_label(label).fill(value)
            page.get_by_role("button", name="Close the settings").click()
            with page.expect_file_chooser() as chooser:
                page.get_by_role("button", name="Attach files").click()
            chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": PICTURE})
            ask(page, "What is this?")
            before = ask(page, "And why?")
            # A reload stores the last answer at once, and shows that the release has it.
            reload(page)
            expect(page.get_by_role("article")).to_have_count(4)
            port = old.http.base_url.port

        # A browser keeps its storage by host and port.
        with Server("-m", models / "qwen3-vl", "--port", port) as new, profile.new_page() as page:
            page.goto(f"{new.url}/#chat")
            page.get_by_role("link", name="What is this?").click()
            expect(page.get_by_role("article")).to_have_count(4)
            expect(page.get_by_role("img", name="a.png")).to_have_js_property("naturalWidth", 48)
            after = ask(page, "And then?")

    *history, answer, question = after.pop("messages")
    assert history == before.pop("messages")
    assert base64.b64encode(PICTURE).decode() in str(history)
    assert (answer["role"], question["content"]) == ("assistant", "And then?")
    assert before.items() <= after.items() and after["max_tokens"] == 4


def test_transcripts_keep_their_names_and_text(browser, each_release, models):
    # The first release kept only the latest.
    keeps_a_list = (each_release / "mlxserve/ui/transcribe/store.js").exists()
    names = ["first.wav", "second.wav"] if keeps_a_list else ["only.wav"]
    model, texts = ("-m", models / "parakeet"), {}
    with browser.new_context(reduced_motion="reduce") as profile:
        profile.set_default_timeout(60_000)
        with Server(*model, PYTHONPATH=each_release) as old, profile.new_page() as page:
            user = Visitor(page, old.url)
            user.open("transcribe", "parakeet")
            for seconds, name in enumerate(names, start=1):
                expect(user.button("Choose a file")).to_be_enabled()
                user.hand_over("drop", name, "audio/wav", recording(babble(seconds)))
                expect(page.locator("#transcript-name")).to_have_text(name)
                expect(user.button("Choose a file")).to_be_enabled()
                texts[name] = page.locator("#segments p").all_inner_texts()
                assert any(texts[name])
            reload(page)
            expect(page.locator("#segments p")).to_have_text(texts[name])
            port = old.http.base_url.port

        with Server(*model, "--port", port) as new, profile.new_page() as page:
            page.goto(f"{new.url}/#transcribe")
            for name in names:
                if keeps_a_list:
                    page.locator("#transcripts").select_option(label=name)
                expect(page.locator("#transcript-name")).to_have_text(name)
                expect(page.locator("#segments p")).to_have_text(texts[name])
