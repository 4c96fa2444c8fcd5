"""`mlxserve batch`."""

import fcntl
import json
import re
import shutil

import pytest
from openai.types.chat import ChatCompletion

from mlxserve.cli.commands.batch.requests import read_requests
from mlxserve.cli.commands.batch.results import Expected, Result, open_results
from mlxserve.protocol.errors import ServeError
from tests.support import checkpoints
from tests.support.server import HELLO, eventually, mlxserve

CHAT = "/v1/chat/completions"


def line(name, url=CHAT, **body):
    body = {"model": "llama", "messages": HELLO, "max_tokens": 6, "temperature": 0} | body
    request = {"custom_id": name, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False) + "\n"


def results(path):
    listed = list(map(json.loads, path.read_bytes().splitlines()))
    assert len({result["custom_id"] for result in listed}) == len(listed)
    return {result["custom_id"]: result for result in listed}


def test_a_batch_alone_and_then_resumed_on_a_server(server, models, tmp_path):
    file, output = tmp_path / "a.jsonl", tmp_path / "a.results.jsonl"
    good = [line(f"seed {seed}", seed=seed, temperature=1, stream=True) for seed in range(8)]
    bad = [line("hot", temperature=900), "{oops\n", line("lost", model="lama"), line("a", "/props")]
    file.write_text("".join(good + bad))
    first = mlxserve("batch", file, "--models-dir", models, "--max-batch", 3, "--no-server")
    assert first.returncode == 1
    assert first.stderr.endswith(f"8 succeeded and 4 failed: see {output}\n")
    found = results(output)
    for seed in range(8):
        reply = ChatCompletion.model_validate(found[f"seed {seed}"]["response"]["body"])
        assert reply.choices == server.chat("llama", max_tokens=6, seed=seed, temperature=1).choices
    errors = {name: result["error"] for name, result in found.items() if result["error"]}
    assert {name: error["line"] for name, error in errors.items()} == {
        "hot": 9,
        None: 10,
        "lost": 11,
        "a": 12,
    }
    assert found["hot"]["response"]["body"]["error"]["param"] == "temperature"
    assert "did you mean llama" in errors["lost"]["message"]

    # As a crash leaves it: the last success is cut short.
    lines = output.read_bytes().splitlines(keepends=True)
    *kept, cut = (text for text in lines if json.loads(text)["error"] is None)
    output.write_bytes(b"".join(text for text in lines if text != cut) + cut[:99])
    others = [
        line("hot"),
        line("response", "/v1/responses", input="Hello", max_output_tokens=2),
        line("vector", "/v1/embeddings", model="bert", input="Hello"),
    ]
    file.write_text("".join(good + others))
    second = mlxserve("batch", file, "--models-dir", models, "--port", server.http.base_url.port)
    assert second.returncode == 0, second.stderr
    assert "11 succeeded (7 in an earlier run) and 0 failed" in second.stderr
    assert output.read_bytes().startswith(b"".join(kept))
    found = results(output)
    assert len(found) == 11
    assert found["vector"]["response"]["body"]["data"][0]["embedding"]
    assert found["hot"]["response"]["request_id"] in server.log


def test_a_batch_is_never_finished_by_other_weights_or_settings(user, models, tmp_path):
    file, output = tmp_path / "a.jsonl", tmp_path / "a.results.jsonl"
    model = checkpoints.copy(models / "llama", tmp_path / "llama")
    weights = model / "model.safetensors"
    command = "batch", file, "-m", model, "--no-server", "--max-batch", 1
    file.write_text("".join(line(number, max_tokens=20) for number in range(2000)))
    with user.starting(*command) as process:
        eventually(lambda: output.exists() and output.read_bytes().endswith(b"\n"))
        original = weights.read_bytes()
        (tmp_path / "new").write_bytes(original[:-4] + bytes(4))
        (tmp_path / "new").replace(weights)
        assert "the files of llama have changed" in process.communicate()[1]
    before = output.read_bytes()
    assert "line 1 of" in (said := user(*command).stderr) and "with other weights" in said

    # A copy of the first weights is the same model.
    shutil.copyfile(models / "llama" / weights.name, weights)
    said = user(*command, MLXSERVE_SYSTEM_PROMPT="Be brief").stderr
    assert "was answered with another --system-prompt:" in said
    assert output.read_bytes() == before
    file.write_text(line(next(iter(results(output))), max_tokens=20) + line("new"))
    assert "2 succeeded (1 in an earlier run)" in user(*command, "--no-speculation").stderr


def test_a_file_as_editors_save_it(tmp_path):
    text = line("a\u2028b") + "\n  \n" + line(7, "/chat/completions") + line(7)
    (tmp_path / "a").write_text(text, encoding="utf-8-sig", newline="\r\n")
    requests, (twice,) = read_requests(str(tmp_path / "a"))
    assert [(item.custom_id, item.url) for item in requests] == [("a\u2028b", CHAT), (7, CHAT)]
    assert (twice.line, twice.error.message) == (5, "line 4 has this `custom_id` too")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "It is empty"),
        (f"[{line('a')[:-1]}]".encode(), "got `array`"),
        (b"\xff\xfe{", "UTF-8"),
    ],
)
def test_a_file_with_no_requests(tmp_path, content, cause):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(ServeError, match=f"has no requests.*`body`.*{cause}"):
        read_requests(str(tmp_path / "a"))


def test_an_output_that_is_not_this_batchs_is_left_as_it_is(tmp_path):
    path = tmp_path / "out"

    def refused(cause, ids):
        before = path.read_bytes()
        with pytest.raises(ServeError, match=re.escape(cause)), open_results(str(path), ids):
            pass
        assert path.read_bytes() == before

    with open_results(str(path), {}) as file:
        file.add(Result("batch_req_1", "a", {}, None))
    refused("answers 'a' for another request or model", {"a": Expected("batch_req_2", {})})
    with path.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        refused("another batch is writing", {})
    path.write_text(line("a").strip())
    refused("is not a batch's result", {})
