"""PDFs, in every dialect and in `run`."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import ollama
import psutil
import pytest

from tests.support.documents import bomb, data_uri, encoded, pdf
from tests.support.server import HELLO, eventually, mlxserve

REPORT = pdf("Sales rose", "Costs fell")
SHOWN = '<file name="a.pdf">\n[Page 1]\nSales rose\n[Page 2]\nCosts fell\n</file>\n\n'
UNNAMED = SHOWN.replace(' name="a.pdf"', "")


def user(*parts):
    return {"role": "user", "content": list(parts)}


def file(content):
    return {"type": "file", "file": {"file_data": data_uri(content), "filename": "a.pdf"}}


def prompt(server, model, *messages):
    return server.http.post("/apply-template", json={"model": model, "messages": messages})


def test_every_dialect_shows_the_same_text(server):
    def tokens(content):
        return server.chat("llama", [{"role": "user", "content": content}]).usage.prompt_tokens

    assert SHOWN in prompt(server, "llama", user(file(REPORT))).json()["prompt"]
    named, unnamed = tokens(SHOWN), tokens(UNNAMED)
    assert tokens([{"type": "image_url", "image_url": {"url": data_uri(REPORT)}}]) == unnamed

    part = {"type": "input_file", "file_data": data_uri(REPORT), "filename": "a.pdf"}
    api = server.client.responses
    first = api.create(model="llama", input=[user(part)], max_output_tokens=1)
    assert first.usage.input_tokens == named
    assert api.input_tokens.count(model="llama", previous_response_id=first.id).input_tokens > named

    source = {"type": "base64", "media_type": "application/pdf", "data": encoded(REPORT)}
    messages = [user({"type": "document", "source": source, "title": "a.pdf"})]
    counted = server.anthropic.messages.count_tokens(model="llama", messages=messages)
    assert counted.input_tokens == named

    with ollama.Client(server.url) as client:
        reply = client.generate("llama", images=[REPORT], options={"num_predict": 1})
    assert reply.prompt_eval_count + (reply.get("prompt_eval_cached_count") or 0) >= unnamed


def test_the_metrics_count_a_document_once_however_often_it_is_asked_about(server):
    def cached_after_asking(text):
        assert prompt(server, "llama", user(file(pdf(text)))).is_success
        return re.search(
            r"^mlxserve_media_cache_bytes (\S+)", server.http.get("/metrics").text, re.M
        )[1]

    first, again, other = (float(cached_after_asking(text)) for text in ("One", "One", "Two"))
    assert 0 < first == again < other


def test_a_scan_reaches_a_model_that_can_see(server):
    def reply(colour):
        messages = [user(file(pdf("Sales rose", [colour, "Scanned with ExampleScan"])))]
        return server.chat("qwen3-vl", messages, temperature=0, logprobs=True).choices[0].logprobs

    assert reply((255, 0, 0)) != reply((0, 0, 255))


def test_a_file_by_its_path_must_be_in_an_allowed_folder(server, allowed, tmp_path):
    def status(folder):
        (folder / "a.pdf").write_bytes(REPORT)
        part = {"type": "document_url", "document_url": str(folder / "a.pdf")}
        return prompt(server, "llama", user(part)).is_success

    assert status(allowed) and not status(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(pdf("Secret", encrypted=True), "an encrypted PDF"), (REPORT[:60], "a truncated or damaged")],
    ids=["encrypted", "damaged"],
)
def test_a_bad_pdf_is_named_and_in_a_history_left_out(server, content, cause):
    refused = prompt(server, "llama", user(file(content)))
    assert refused.status_code == 400
    assert f"`messages[0].content[0]` (a.pdf): it is {cause}" in refused.json()["error"]["message"]
    result = {"role": "tool", "tool_call_id": "a", "content": "Read"}
    for history in ([user(file(content)), *HELLO], [*HELLO, result, user(file(content))]):
        assert (
            f"[Left out a.pdf: it is {cause}" in prompt(server, "llama", *history).json()["prompt"]
        )


def readers(server):
    """The server's PDF readers."""
    found = []
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.Error):
            if "mlxserve.media.pdf" in child.cmdline():
                found.append(child)
    return found


def test_a_pdf_is_read_no_further_once_its_client_leaves(server):
    def reserved():
        return server.http.get("/props").json()["media"]["reserved_bytes"]

    with server.leaving("/v1/chat/completions", model="llama", messages=[user(file(bomb()))]):
        eventually(lambda: reserved() > 2**27)
    eventually(lambda: not readers(server) and not reserved())
    assert psutil.Process(server.process.pid).memory_info().rss < 2**29


def test_a_crash_of_the_pdf_reader_fails_only_its_request(server):
    with server.endless("llama") as stream, ThreadPoolExecutor() as pool:
        refused = pool.submit(prompt, server, "llama", user(file(bomb())))
        while not refused.done():
            for reader in readers(server):
                with contextlib.suppress(psutil.Error):
                    reader.kill()
        assert "the PDF reader was ended by signal 9" in refused.result().json()["error"]["message"]
        assert next(stream).choices
    assert SHOWN in prompt(server, "llama", user(file(REPORT))).json()["prompt"]


def test_run_reads_a_file(server, models, tmp_path):
    (tmp_path / "a.pdf").write_bytes(REPORT)
    ran = mlxserve("run", models / "llama", "Why?", "--file", tmp_path / "a.pdf", "-n", 1, "--json")
    expected = server.chat("llama", [{"role": "user", "content": f"{SHOWN}Why?"}]).usage
    assert f'"prompt_tokens": {expected.prompt_tokens},' in ran.stdout
