"""Drives the web page as a user would, and makes audio for its microphone."""

import base64
import json
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from tests.support.speech import RATE

# Neither a header nor a subprotocol can hold this as it is.
KEY = "s3/cr+t=é"
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)<\\script>"
CODE = 'def f(x):\n    return "<b>"'
THOUGHT = "Let me *see*."
ANSWER = f"""## Plan

It is **4**, by `2+2`.

```python
{CODE}
```

{HOSTILE} [run](javascript:alert(3)) ![leak](https://example.invalid/p.png)"""

_WATCH_POLICY = """addEventListener("securitypolicyviolation",
    (event) => console.error(`${event.violatedDirective} blocked ${event.blockedURI}`))"""
_HAND_OVER = """([how, name, type, content]) => {
    const data = new DataTransfer();
    const bytes = Uint8Array.from(atob(content), (character) => character.charCodeAt(0));
    data.items.add(new File([bytes], name, { type }));
    const options = { bubbles: true, cancelable: true };
    document.activeElement.dispatchEvent(how === "drop"
        ? new DragEvent(how, { ...options, dataTransfer: data })
        : new ClipboardEvent(how, { ...options, clipboardData: data }));
}"""

_KEEP_TRANSCRIPTS = """async (names) => {
    const { save } = await import("./ui/transcribe/store.js");
    const segments = [{ start: 0, end: 1, text: "Hi" }];
    for (const [age, name] of names.entries()) {
        await save({ id: name, name, created: -age, segments });
    }
}"""


class Visitor:
    """One tab on the page.

    `faults` gathers what the page must never do, and `asked` the chat requests that it sent.
    """

    def __init__(self, page, url):
        self.page, self.url = page, url
        self.faults, self.asked = [], []
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        page.add_init_script(_WATCH_POLICY)
        page.on("console", self._logged)
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("dialog", self._alerted)
        page.on("request", self._requested)

    def _logged(self, message):
        if message.type == "error":
            self.faults.append(f"{message.text}, at {message.location['url']}")

    def _alerted(self, dialog):
        self.faults.append(f"a dialog: {dialog.message}")
        dialog.dismiss()

    def _requested(self, request):
        if not request.url.removeprefix("blob:").startswith(f"{self.url}/"):
            self.faults.append(f"a request for {request.url}")
        if request.url.endswith("/chat/completions"):
            self.asked.append(request.post_data_json)

    def excuse(self, status):
        """Forget the faults for this status. Chromium logs even a refusal that the page handles."""
        self.faults[:] = [fault for fault in self.faults if f"status of {status}" not in fault]

    def another_tab(self, address, script=""):
        """Open a tab in the same profile, whose faults count as this one's."""
        other = Visitor(self.page.context.new_page(), self.url)
        other.faults = self.faults
        other.page.add_init_script(script)
        other.page.goto(address)
        return other

    def answer_with(self, text, finish="stop"):
        """Stand in for the model, in all of the profile's tabs."""
        chunk = {"choices": [{"delta": {"content": text}, "finish_reason": finish}]}
        stream = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        self.page.context.route("**/chat/completions", lambda route: route.fulfill(body=stream))

    def open(self, view, model=None):
        self.page.goto(f"{self.url}/#{view}")
        if model:
            self.page.get_by_role("combobox", name="Model").select_option(model)
        return self.page

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def set(self, settings):
        self.button("Settings").click()
        for label, value in settings.items():
            self.page.locator("#settings").get_by_label(label).fill(value)
        self.button("Close the settings").click()

    def send(self, text):
        answers = self.page.get_by_role("article", name="Answer")
        before = answers.count()
        self.box.fill(text)
        self.box.press("Enter")
        return answers.nth(before)

    def ask(self, text):
        answer = self.send(text)
        expect(answer).to_have_attribute("aria-busy", "false")
        return answer

    def hand_over(self, how, name, type, content):
        """Give the page a file. `how` is "drop" or "paste"."""
        self.page.evaluate(_HAND_OVER, [how, name, type, base64.b64encode(content).decode()])

    def double_tap(self, target):
        """Tap twice. The touches state their times, so a slow machine cannot part them."""
        target.scroll_into_view_if_needed()
        box, began = target.bounding_box(), time.time()
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        device = self.page.context.new_cdp_session(self.page)
        for step, points in enumerate([[middle], [], [middle], []]):
            kind = "touchStart" if points else "touchEnd"
            touch = {"type": kind, "touchPoints": points, "timestamp": began + step * 0.06}
            device.send("Input.dispatchTouchEvent", touch)

    def keep_transcripts(self, *names):
        """Store transcripts, the newest first, and show them."""
        self.open("transcribe").evaluate(_KEEP_TRANSCRIPTS, names)
        reload(self.page)

    def copied(self, button):
        button.click()
        expect(button.locator("[data-shape=check]")).to_be_attached()
        return self.page.evaluate("navigator.clipboard.readText()")

    def saved(self, button):
        with self.page.expect_download() as download:
            self.button(button).click()
        return download.value.suggested_filename, Path(download.value.path()).read_text()


def reload(page):
    """Reload from within the page.

    The browser learns of `history.replaceState` a moment late, so its own reload, sent right after
    a keystroke, may go to the address from before.
    """
    with page.expect_event("load"):
        page.evaluate("setTimeout(() => location.reload())")


def babble(seconds):
    """Return gliding vowels and then a pause, which pass voice detection as tones do not."""
    times = np.arange(round(seconds * RATE)) / RATE

    def sway(hertz):
        return np.sin(2 * np.pi * hertz * times)

    pitch = 130 + 25 * sway(1.3)
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    voice = (0.6 + 0.4 * sway(4)) * sum(
        np.sin(harmonic * phase) / harmonic / (1 + ((harmonic * pitch - formant) / 80) ** 2)
        for harmonic in range(1, 30)
        for formant in (500 + 220 * sway(3), 1500 + 500 * sway(2), 2600)
    )
    return np.concatenate([voice / np.abs(voice).max() * 16000, np.zeros(RATE)]).astype("<i2")
