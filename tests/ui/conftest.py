"""A headless Chromium, and a server for it to visit."""

import contextlib
import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import checkpoints, families, tts
from tests.support.server import Server
from tests.support.speech import recording
from tests.ui.driver import ANSWER, HOSTILE, KEY, THOUGHT, Visitor, babble

# Only there to end a test that has failed.
PATIENCE_MS = 60_000


# Not for the session: Playwright holds the thread's event loop, which other tests need.
@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not program:
        pytest.skip("there is no chromium on PATH: install it, or set CHROMIUM to Chrome's path")
    microphone = tmp_path_factory.mktemp("microphone") / "babble.wav"
    microphone.write_bytes(recording(babble(1)))
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone}",
    ]
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=flags)
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def site(models, tmp_path_factory):
    """A server with a key, and a model of each task."""
    folder = tmp_path_factory.mktemp("site")
    families.build(folder / "talker", "qwen3", f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}")
    for name in ("gemma4-vl", "parakeet"):
        shutil.copytree(models / name, folder / name)
    tts.build_qwen3(folder / "speaker")
    # These two are only listed.
    checkpoints.copy(models / "llama", folder / HOSTILE, model_type="bert")
    checkpoints.copy(
        models / "llama", folder / "ranker", architectures=["ForSequenceClassification"]
    )
    with Server("--models-dir", folder, "--api-key", KEY) as running:
        running.http.headers.update({"x-api-key": KEY.encode()})
        yield running


@pytest.fixture
def visit(browser, site):
    """Yield a factory of visitors, each with a new profile. Fail the test if one saw a fault."""
    visitors = []

    def arrive(knows_key=True, at=site, **device):
        kept = [{"name": "mlxserve.key", "value": json.dumps(KEY)}] if knows_key else []
        context = browser.new_context(
            permissions=["microphone", "clipboard-read", "clipboard-write"],
            storage_state={"origins": [{"origin": site.url, "localStorage": kept}]},
            reduced_motion="reduce",
            **device,
        )
        stack.enter_context(context).set_default_timeout(PATIENCE_MS)
        visitors.append(Visitor(context.new_page(), at.url))
        return visitors[-1]

    with contextlib.ExitStack() as stack:
        yield arrive
    assert [fault for visitor in visitors for fault in visitor.faults] == []


@pytest.fixture
def user(visit):
    return visit()
