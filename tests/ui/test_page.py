"""The web page, in headless Chromium. One file, so that one browser and one server do for all."""

import base64
import json
import re
from pathlib import Path

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

import mlxserve
from tests.support import documents, media
from tests.support.server import eventually
from tests.support.speech import chirps, recording, with_tracks
from tests.ui.driver import ANSWER, CODE, HOSTILE, KEY, PHONE, THOUGHT, babble, reload


def test_the_files_need_no_key_and_come_under_a_strict_policy(site):
    folder = Path(mlxserve.__file__).with_name("ui")
    files = [file for file in folder.rglob("[!.]*.*") if file.name != "index.html"]
    with httpx.Client(base_url=site.url, trust_env=False) as stranger:
        for file in files:
            assert stranger.get(f"/ui/{file.relative_to(folder)}").content == file.read_bytes()
        head = stranger.head("/")
        assert head.status_code == 200
        policy = head.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert not re.search(r"unsafe|\*|https?:|data:", policy)
        assert stranger.get("/", headers={"if-none-match": head.headers["etag"]}).status_code == 304
        assert stranger.post("/").status_code == 401
        assert stranger.get("/ui/%2e%2e/__init__.py").status_code == 401


def test_it_asks_for_the_key_until_it_is_right(visit):
    user = visit(knows_key=False)
    page = user.open("chat")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(dialog.get_by_role("alert")).to_have_text("The server refused that key.")
    dialog.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#chat-model")).to_contain_text("talker")
    reload(page)
    expect(page.locator("#chat-model")).to_contain_text("talker")
    assert "s3" not in page.evaluate("JSON.stringify(localStorage)")
    user.button("Forget the key").click()
    expect(dialog).to_be_visible()
    user.excuse(401)


def test_a_chat(user, site):
    page = user.open("chat", "talker")
    user.set({"System prompt": "Be brief.", "Temperature": "0", "Top-k": "5"})
    first = user.ask("What is 2+2?")
    expect(first.get_by_role("heading", level=2)).to_have_text("Plan")
    expect(first.locator("strong")).to_have_text("4")
    expect(first.locator("pre .keyword")).to_have_text(["def", "return"])
    assert user.copied(first.get_by_label("Copy the code")) == CODE
    assert user.copied(first.get_by_label("Copy", exact=True)) == ANSWER

    expect(first.get_by_text("Let me")).to_be_hidden()
    first.get_by_text("Thought for").press("Enter")
    expect(first.locator("details em")).to_have_text("see")

    second = user.ask("And again?")
    sent = user.asked[-1]
    assert (sent["temperature"], sent["top_k"], "top_p" in sent) == (0, 5, False)
    contents = [message["content"] for message in sent["messages"]]
    assert contents == ["Be brief.", "What is 2+2?", ANSWER, "And again?"]
    assert sent["messages"][2]["reasoning_content"] == THOUGHT
    total = site.http.post("/v1/chat/completions/input_tokens", json=sent).json()["input_tokens"]
    expect(
        second.get_by_text(re.compile(rf"^[1-9]\d+ of {total} prompt tokens cached"))
    ).to_be_visible()
    expect(second.get_by_text(re.compile(r"^[\d.,]+ tokens/s$"))).to_be_visible()

    reload(page)
    expect(page.get_by_role("article")).to_have_count(4)
    name, text = user.saved("Save as Markdown")
    assert name.endswith(".md")
    assert text.count(ANSWER) == 2


def test_stop_and_retry(user, site):
    def endless(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    page = user.open("chat", "talker")
    user.set({"Temperature": "0"})
    page.route("**/chat/completions", endless, times=1)
    answer = user.send("Go on for ever")
    expect(answer.locator("pre").first).to_be_visible()
    expect(answer).to_have_attribute("aria-busy", "true")
    user.button("Stop").click()
    expect(answer.locator(".ending")).to_have_text("Stopped")
    eventually(lambda: site.worker("talker")["running"] == 0)

    user.button("Retry").click()
    expect(answer.locator("footer")).to_contain_text("2 / 2")
    assert user.copied(answer.get_by_label("Copy", exact=True)) == ANSWER
    assert user.asked[-1]["messages"] == [{"role": "user", "content": "Go on for ever"}]
    user.button("Previous version").click()
    expect(answer.locator(".ending")).to_have_text("Stopped")


def test_a_picture_a_clip_and_a_sound(user, site):
    page = user.open("chat", "gemma4-vl")
    user.set({"Temperature": "0", "Token limit": "4"})
    files = {
        "image": ("paste", "a.png", "image/png", media.encoded(media.noise(1))),
        "video": ("drop", "b.mp4", "video/mp4", media.clip([media.noise(2)] * 2, codec="libx264")),
        "audio": ("drop", "c.wav", "audio/wav", recording(babble(0.2))),
    }
    for file in files.values():
        user.hand_over(*file)
    answer = user.ask("What are these?")
    expect(page.get_by_role("img", name="a.png")).to_have_js_property("naturalWidth", 48)
    *parts, words = user.asked[-1]["messages"][0]["content"]
    assert words == {"type": "text", "text": "What are these?"}
    for part, (kind, (*_, content)) in zip(parts, files.items(), strict=True):
        assert base64.b64decode(part[f"{kind}_url"]["url"].partition(",")[2]) == content
    direct = site.http.post("/v1/chat/completions", json=user.asked[-1] | {"stream": False}).json()
    expect(answer).to_contain_text(f"of {direct['usage']['prompt_tokens']} prompt tokens")


def test_the_frames_that_the_model_saw_and_a_time_in_the_answer_play_the_clip(user, site):
    colours = [media.RED] * 122 + [media.BLUE] * 8 + [media.WHITE] * 60
    slides = [Image.new("RGB", (64, 36), colour) for colour in colours]
    page = user.open("chat", "gemma4-vl")
    page.set_viewport_size({"width": 360, "height": 700})
    user.set({"Token limit": "2"})
    user.hand_over("drop", "talk.webm", "video/webm", media.clip(slides, 2, "libvpx-vp9", "webm"))

    def with_a_time(route):
        events = site.http.post("/v1/chat/completions", json=route.request.post_data_json).text
        said = '"content":"At 1:20, not `0:30` or 9:15 am. "'
        route.fulfill(
            body=events.replace('"content":""', said, 1), content_type="text/event-stream"
        )

    page.route("**/v1/chat/completions", with_a_time)
    answer = user.ask("What happens?")
    expect(answer.locator(".frames button")).to_have_text(["0:00", "1:01", "1:05"])
    expect(answer.locator("canvas").last).to_have_attribute("width", "256")
    pixel = "canvas => [...canvas.getContext('2d').getImageData(9, 9, 1, 1).data]"
    assert answer.locator("canvas").nth(1).evaluate(pixel) == pytest.approx(
        [0, 0, 255, 255], abs=20
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    expect(answer.locator(".moment")).to_have_text(["1:20"])
    plays_from = """([video, seconds]) =>
        !video.paused && video.currentTime > seconds && video.currentTime < seconds + 14"""
    player = answer.locator("video").element_handle()
    answer.locator(".moment").click()
    eventually(lambda: page.evaluate(plays_from, [player, 80]))
    answer.get_by_label("Play from 1:01").click()
    eventually(lambda: page.evaluate(plays_from, [player, 61.5]))

    # The same frames are not shown twice.
    expect(user.ask("And then?").locator(".strip")).to_have_count(0)


def test_a_pdf_reaches_a_model_that_takes_only_text(user, site):
    user.open("chat", "talker")
    user.hand_over("drop", "report.pdf", "application/pdf", documents.pdf("Sales rose"))
    expect(user.ask("What is this?")).to_contain_text("prompt tokens")
    prompt = site.http.post("/apply-template", json=user.asked[-1]).json()["prompt"]
    assert '<file name="report.pdf">\nSales rose\n</file>\n\nWhat is this?' in prompt


def test_what_cannot_be_sent_is_explained(user):
    page = user.open("chat", "talker")
    problem = page.locator("#composer").get_by_role("alert")
    user.hand_over("drop", "a.bin", "", b"\0\1")
    expect(problem).to_have_text("a.bin is not a picture, a clip, a sound, a PDF or a text file.")
    user.hand_over("drop", "a.png", "image/png", media.encoded(media.noise(1)))
    expect(problem).to_contain_text("talker takes no pictures")
    user.button("Send").click()
    user.button("Remove a.png").click()
    expect(problem).to_be_hidden()
    assert user.asked == []

    user.set({"JSON schema": '{"type": "nothing"}'})
    expect(user.ask("Hello").get_by_role("alert")).to_contain_text("JSON schema is invalid")
    user.excuse(400)


def test_a_refused_file_is_named_and_no_message_goes_on_without_it_unsaid(user):
    page = user.open("chat", "gemma4-vl")
    user.box.fill("Read this")
    page.evaluate("""() => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File(["\\0"], "a.bin"));
        draft.dispatchEvent(new ClipboardEvent("paste", { bubbles: true, clipboardData }));
        draft.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
    }""")
    expect(page.locator("#composer-problem")).to_contain_text("a.bin is not")
    expect(user.box).to_have_value("Read this")

    user.set({"System prompt": "Be brief.", "Token limit": "1"})
    user.hand_over("drop", "good.png", "image/png", media.encoded(media.noise(1)))
    user.hand_over("drop", "`cut`.png", "image/png", media.encoded(media.noise(1))[:100])
    problem = user.ask("Read this").get_by_role("alert")
    expect(problem).to_have_text(re.compile(r"^`cut`\.png: it is truncated"))
    expect(problem).not_to_contain_text("Error")
    expect(page.locator("#composer-note")).to_contain_text("`cut`.png was refused, so a new")
    user.excuse(400)


def test_model_output_and_names_stay_text(user):
    page = user.open("chat", "talker")
    user.set({"Temperature": "0"})
    user.hand_over("drop", f"{HOSTILE}.svg", "image/svg+xml", b"<svg onload='alert(4)'/>")
    answer = user.ask(HOSTILE)
    expect(answer).to_contain_text(f"{HOSTILE} [run](javascript:alert(3))")
    expect(answer.get_by_role("link")).to_have_text(["leak"])
    expect(page.locator(".bubble")).to_have_text(HOSTILE)
    expect(page.locator(".user .name")).to_have_text(f"{HOSTILE}.svg")
    expect(page.locator("#chats a")).to_have_text(HOSTILE)
    page.get_by_role("link", name="Models").click()
    expect(page.get_by_role("heading", name=HOSTILE)).to_be_visible()
    expect(page.locator("body script, [onerror], [onload], #thread img")).to_have_count(0)

    # Should the page ever slip, the browser still refuses markup. This also tests the fault watch.
    assert user.faults == []
    slip = "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }"
    with page.expect_console_message(lambda message: "trusted-types-for blocked" in message.text):
        assert page.evaluate(slip) == "TypeError"
    assert user.faults
    user.faults.clear()


def test_markdown_is_the_same_whole_and_streamed(user):
    render = """async (text) => {
        const { markdownIn } = await import("./ui/markdown/render.js");
        const { html } = await import("./ui/shared/dom.js");
        const { request } = await import("./ui/shared/api.js");
        const [whole, streamed] = ["whole", "streamed"].map((id) =>
            markdownIn(document.body.appendChild(html("div", { id }))));
        // The first request starts the renderer.
        await request("ui/markdown", { json: { text: "" } });
        for (let end = 1; end < text.length; end += 5) {
            streamed(text.slice(0, end), true);
            // The rest waits for the table to be drawn, however slow the machine is.
            const isPastTable = text.slice(0, end).includes("|b|");
            do await new Promise((resolve) => setTimeout(resolve, 20));
            while (isPastTable && !document.querySelector("#streamed table"));
            window.heading ??= document.querySelector("#streamed h2");
        }
        streamed(text, true);
        while (!document.querySelector("#streamed [href^=mailto]")) {
            await new Promise((resolve) => setTimeout(resolve, 20));
        }
        streamed(text);
        whole(text);
    }"""
    text = f"{ANSWER}\n\n1. $5 or\n\n2. $x^2$\n\n|a|\n|-|\n|b|\n\n[c]\n\nd\n\ne\n\n[c]: mailto:c"
    page, sent = user.open("models"), []
    page.on(
        "request", lambda call: "markdown" in call.url and sent.append(call.post_data_json or {})
    )
    page.evaluate(render, text)
    expect(page.locator("#whole math msup")).to_have_text("x2")
    expect(page.locator("#streamed a")).to_have_text(["leak", "c", "mailto:c"])
    assert page.inner_html("#streamed") == page.inner_html("#whole")
    # Blocks that have ended are neither sent again nor replaced.
    assert page.evaluate("heading.isConnected")
    assert any(not text.startswith(body.get("text", "")) for body in sent)


def test_json_is_shown_exactly_and_a_wrapped_schema_is_enforced(user):
    value = {"__id__": "a\\b *c* ```"}
    page = user.open("chat", "talker")
    user.set({"JSON schema": '{"name": "Ann"}'})
    user.send("Hello")
    expect(page.locator("#composer-problem")).to_contain_text("This is no schema")
    user.button("Close the settings").click()
    user.set({"JSON schema": json.dumps({"name": "it", "schema": {"const": value}})})
    user.button("Settings").click()
    page.get_by_label("Reasoning", exact=True).select_option("off")
    assert json.loads(user.ask("Hello").locator("code").inner_text()) == value

    page.get_by_label("Token limit").fill("2")
    expect(user.ask("Again").locator(".ending")).to_have_text("Cut off at the token limit")
    expect(user.button("Continue")).to_have_count(0)


def test_an_answer_cut_off_in_code_is_exported_closed_and_continues_beside_a_schema(user):
    user.answer_with("1. Run\n   ````sh\n   ```\n   ls", finish="length")
    page = user.open("chat", "talker")
    user.ask("How? ~~~")
    user.ask("~~~\nAnd?")
    text = user.saved("Save as Markdown")[1]
    assert "   ls\n   ````\n\n## You\n\n~~~\nAnd?\n~~~\n\n## talker" in text

    page.context.unroute("**/chat/completions")
    user.set({"JSON schema": '{"type": "object"}', "Token limit": "1"})
    with page.expect_response("**/chat/completions") as continued:
        user.button("Continue").click()
    assert continued.value.ok


def test_a_text_model_goes_on_without_an_earlier_picture(user):
    page = user.open("chat", "gemma4-vl")
    user.set({"Token limit": "1"})
    user.hand_over("drop", "a.png", "image/png", media.encoded(media.noise(1)))
    user.ask("What is this?")
    user.open("chat/" + page.url.rpartition("/")[2], "talker")
    expect(page.locator("#composer-note")).to_contain_text("goes on without a.png")
    expect(user.ask("And now?")).to_contain_text("prompt tokens")
    assert '"a.png" was attached' in user.asked[-1]["messages"][0]["content"][0]["text"]


def test_a_long_history_is_searched_by_words_and_passed_in_a_few_keys(user):
    page = user.open("chat", "talker")
    page.evaluate("""async () => {
        const [{ save }, { newChat, addMessage }] = await Promise.all(
            ["store", "tree"].map((name) => import(`./ui/chat/${name}.js`)));
        for (let number = 0; number < 40; number++) {
            const chat = { ...newChat(), title: `Chat ${number}` };
            addMessage(chat, null, { role: "user", files: [], text: `Café au lait x${number}x` });
            save(chat);
        }
    }""")
    reload(page)
    page.get_by_label("Search chats").fill("x7x  cafe")
    expect(page.locator("#chats a")).to_have_text(["Chat 7"])
    page.get_by_label("Search chats").fill("")
    for key in ("Tab", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#chats a").nth(1)).to_be_focused()
    for _ in range(3):
        page.keyboard.press("Tab")
    expect(page.locator("#toggle-history")).to_be_focused()
    page.locator(".top a").first.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(user.box).to_be_focused()


def test_live_transcription_from_the_microphone(user):
    events = []

    def listen(socket):
        assert "/v1/realtime" in socket.url
        socket.on("framereceived", lambda frame: events.append(json.loads(frame)))

    user.page.on("websocket", listen)
    page = user.open("transcribe", "parakeet")
    user.button("Record").click()
    expect(page.locator("#segments li:not(.open) p").first).to_have_text(re.compile(r"\w"))
    expect(page.locator("#progress")).to_have_text("Listening…")
    user.button("Stop").click()
    expect(user.button("Record")).to_be_focused()
    expect(page.locator("#transcribe-problem")).to_be_hidden()

    done = [event["transcript"].strip() for event in events if event["type"].endswith(".completed")]
    transcripts = [text for text in done if text]
    expect(page.locator("#segments p")).to_have_text(transcripts)
    assert user.copied(user.button("Copy the text")).split() == " ".join(transcripts).split()
    start = next(event["audio_start_ms"] for event in events if "audio_start_ms" in event)
    seconds, ms = divmod(start, 1000)
    assert user.saved("Save as SRT")[1].startswith(f"1\n00:00:{seconds:02},{ms:03} --> ")


def test_a_file_is_transcribed_and_saved_as_subtitles(user, site):
    def from_the_api(format):
        form = {"model": "parakeet", "response_format": format}
        return site.http.post("/v1/audio/transcriptions", data=form, files={"file": sound}).text

    # Its sound starts late, and lasts longer than a cue may.
    track = media.with_sound(9, babble(8), start=5)
    sound = media.clip([media.noise(0)] * 12, format="matroska", setup=track)
    page = user.open("transcribe", "parakeet")
    user.hand_over("drop", "broken.wav", "audio/wav", b"no sound")
    expect(page.locator("#transcribe-problem")).to_contain_text("broken.wav: ")
    user.excuse(400)

    with page.expect_file_chooser() as chooser:
        user.button("Choose a file").click()
    chooser.value.set_files({"name": "<b>talk.mkv", "mimeType": "video/webm", "buffer": sound})
    expect(page.locator("#transcript-name")).to_have_text("<b>talk.mkv")
    assert user.copied(user.button("Copy the text")).split() == from_the_api("text").split()
    for format in ("srt", "vtt"):
        name, text = user.saved(f"Save as {format.upper()}")
        assert name.endswith(f"talk.{format}")
        assert text == from_the_api(format)
        starts = re.findall(r"^00:00:(\d\d)\S+ -->", text, re.MULTILINE)
        assert starts[0] == "05" < starts[-1]
    expect(page.locator("#segments .time").first).to_have_text("0:05")


def test_an_answer_is_read_aloud(user, site):
    user.page.add_init_script("""
        const start = AudioBufferSourceNode.prototype.start;
        window.played = [];
        AudioBufferSourceNode.prototype.start = function (when) {
            played.push(...this.buffer.getChannelData(0).map((sample) => sample * 2 ** 15));
            start.call(this, when);
        };""")
    page, asked, short = user.open("chat", "talker"), [], {"input": "Hi.", "seed": 1}

    def shorten(route):
        asked.append(route.request.post_data_json)
        route.continue_(post_data=asked[-1] | short)

    page.route("**/audio/speech", shorten)
    expect(user.ask("What is 2+2?").get_by_role("link", name="leak")).to_be_visible()
    user.button("Read aloud").click()
    page.wait_for_function("() => played.length")
    expect(user.button("Read aloud")).to_be_visible()
    sound = site.http.post("/v1/audio/speech", json=asked[0] | short).content
    assert page.evaluate("played") == memoryview(sound).cast("h").tolist()
    assert asked[0]["input"].startswith("Plan\nIt is 4, by 2+2.\n<img")

    page.unroute("**/audio/speech")
    page.route("**/audio/speech", lambda route: None)
    user.button("Read aloud").click()
    with page.expect_event("requestfailed"):
        user.button("Stop reading").click()
    expect(user.button("Read aloud")).to_be_visible()


def test_models_are_listed_loaded_plotted_and_unloaded(user, site):
    site.http.post("/models/unload", json={"model": "talker"})
    page = user.open("models")
    row = page.get_by_role("listitem", name="talker")
    tags = page.get_by_role("listitem", name="gemma4-vl").locator(".tag")
    expect(tags).to_have_text(["chat", "text", "image", "video", "audio"])
    expect(page.locator(".tag:first-child")).to_contain_text(["embedding", "rerank"])
    expect(page.locator("#chat-model option")).to_have_text(["gemma4-vl", "talker"])
    expect(page.locator("#speech-model option")).to_have_text(["parakeet"])

    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.evaluate("localStorage.setItem('mlxserve.model', JSON.stringify('talker'))")
    expect(page.locator("#chat-model")).to_have_value("talker")
    expect(row.locator(".state")).to_have_text("Not loaded")
    row.get_by_role("button", name="Load", exact=True).click()
    expect(row.locator(".state")).to_have_text("Loaded")
    expect(row).to_contain_text(re.compile(r"[1-9]\d* MB in memory"))

    body = {"model": "talker", "prompt": "a", "max_tokens": 8}
    assert site.http.post("/v1/completions", json=body).is_success
    throughput, memory = page.locator(".plot").all()
    expect(throughput).not_to_contain_text("peak 0.0")
    expect(memory.locator("strong")).not_to_have_text("0 MB")
    for plot in (throughput, memory):
        points = plot.locator(".layer-0 polyline").get_attribute("points").split()
        # The plot's foot is at 100.
        assert min(float(point.split(",")[1]) for point in points) < 100

    row.get_by_role("button", name="Unload").click()
    expect(row.locator(".state")).to_have_text("Not loaded")
    assert site.states()["talker"] == "unloaded"
    # A request by the hidden chat for its model's defaults could cross with the unloading.
    assert not [url for url in requested if "/props" in url]


def test_a_drafter_that_looks_broken_is_pointed_out(user, site):
    listing = site.http.get("/models").json()
    for model in listing["data"]:
        model["drafter"] = {"name": "MTP head", "acceptance": 0.01, "looks_broken": True}
    user.page.route(f"{site.url}/models", lambda route: route.fulfill(json=listing))
    row = user.open("models").get_by_role("listitem", name="talker")
    expect(row).to_contain_text("drafter: MTP head (1% accepted, looks broken)")


def test_the_keyboard_reaches_the_views_and_the_theme(visit):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    user = visit(color_scheme="dark")
    page = user.open("models")
    expect(page.get_by_role("listitem", name="talker")).to_be_visible()
    page.get_by_role("link", name="Chat").focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("heading", name="Transcribe")).to_be_visible()
    dark = background()
    page.get_by_role("link", name="Models").focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert background() == "rgb(255, 255, 255)" != dark
    reload(page)
    expect(user.button("Theme: light")).to_be_visible()
    user.button("Theme: light").press("Space")
    assert background() == dark


def test_a_phone_needs_no_sideways_scrolling(visit):
    overflowing = """() => [...document.querySelectorAll("body *")]
        .filter((node) => node.checkVisibility() && !node.closest(".unseen"))
        .filter((node) => node.getBoundingClientRect().right > 360.5)
        .map((node) => node.outerHTML.slice(0, 80))"""
    user = visit(**PHONE)
    page = user.open("chat", "gemma4-vl")
    user.set({"Temperature": "0", "Token limit": "2"})
    page.get_by_role("textbox", name="Message", exact=True).fill("x" * 200)
    user.button("Send").tap()
    expect(page.get_by_text("tokens cached")).to_be_visible()
    assert page.evaluate(overflowing) == []
    for view in ("Transcribe", "Models"):
        page.get_by_role("link", name=view).tap()
        expect(page.get_by_role("heading", name=view, exact=True)).to_be_visible()
        assert page.evaluate(overflowing) == []


def test_a_narrow_phone_clips_no_number_and_covers_no_heading(visit):
    def fits(selector):
        return page.eval_on_selector(selector, "node => node.scrollWidth <= node.clientWidth")

    user = visit(**PHONE | {"viewport": {"width": 320, "height": 600}})
    page = user.open("chat", "talker")
    terms = " + ".join(f"x_{{{number}}}" for number in range(40))
    user.answer_with(f"1969.\n\nSo ${terms}$ holds.")
    user.box.fill("When?")
    user.button("Send").tap()
    expect(page.locator(".answer math")).to_be_visible()
    expect(page.locator(".answer > p").first).to_have_text("1969.")
    assert fits("#scroller")

    user.keep_transcripts("A recording with a rather long name", "Another")
    expect(page.locator("#transcripts")).to_be_visible()
    assert fits("#transcribe h1")
    models, key = (page.locator(name).bounding_box() for name in ("#to-models", "#forget-key"))
    assert models["x"] + models["width"] <= key["x"]


def test_what_the_model_did_not_get_is_shown_and_kept(user):
    page = user.open("chat", "talker")
    chart = documents.pdf([b"20 5 30 50 re f", "Sales rose"])
    user.hand_over("drop", "report.pdf", "application/pdf", chart)
    notice = "Left out the pictures on page 1 of report.pdf: this model takes no pictures"
    expect(user.ask("What is this?")).to_contain_text(notice)

    user.open("transcribe", "parakeet")
    tracks = with_tracks((chirps(1), "eng", 0), (chirps(1), "ger", 0))
    user.hand_over("drop", "film.mkv", "video/x-matroska", tracks)
    expect(page.locator("#left-out")).to_contain_text("Left out audio track 2 (ger)")
    reload(page)
    expect(page.locator("#left-out")).to_be_visible()
    page.get_by_label("Audio track").fill("1")
    user.hand_over("drop", "again.mkv", "video/x-matroska", tracks)
    expect(page.locator("#transcript-name")).to_have_text("again.mkv")
    expect(page.locator("#left-out")).to_be_hidden()
