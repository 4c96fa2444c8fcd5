"""Workers that die or freeze, and clients that leave."""

import contextlib
import os
import signal

import openai
import psutil
import pytest

from tests.support import checkpoints
from tests.support.server import Server, eventually


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def leaving(server, **body):
    return server.leaving("/v1/completions", ignore_eos=True, **body)


@pytest.fixture(scope="module")
def single(models):
    with Server("-m", models / "llama", "--max-batch", 1, "--stall-timeout", 7) as server:
        server.chat("any")
        yield server


def counts(server):
    worker = server.worker("llama")
    return worker["running"], worker["waiting"]


def test_a_dead_worker_fails_only_its_own_requests_and_is_reloaded(server):
    with (
        server.endless("qwen3") as first,
        server.endless("qwen3") as second,
        server.endless("llama") as other,
    ):
        os.kill(server.worker("qwen3")["pid"], signal.SIGKILL)
        for stream in (first, second):
            with pytest.raises(openai.APIError, match="worker for qwen3 was ended by signal 9"):
                list(stream)
        assert server.models()["qwen3"]["status"]["failed"]
        assert server.worker("llama")["running"] == 1
        assert next(other).choices
    assert server.chat("qwen3").choices
    assert server.models()["qwen3"]["status"] == {"value": "loaded"}


def test_one_model_is_loaded_at_the_start_and_answers_to_any_name(single):
    assert single.states() == {"llama": "loaded"}
    assert single.chat("gpt-4o").model == "llama"
    assert single.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_a_sequence_that_is_decoding_or_queued(single, stream):
    with leaving(single, prompt="a", stream=stream):
        eventually(lambda: counts(single) == (1, 0))
        with leaving(single, prompt="b", stream=stream):
            eventually(lambda: counts(single) == (1, 1))
        eventually(lambda: counts(single) == (1, 0))
    eventually(lambda: counts(single) == (0, 0))


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_a_prefill_and_what_was_computed_is_kept(single, stream):
    prompt = str(stream) * 100_000
    with leaving(single, prompt=prompt[:400_000], stream=stream):
        eventually(lambda: counts(single) == (1, 0))
    eventually(lambda: counts(single) == (0, 0))
    assert single.complete("llama", prompt[:100], max_tokens=1).timings["cache_n"] == 99


def test_a_frozen_worker_is_ended_and_a_request_with_no_output_yet_is_retried(single):
    expected = single.chat("llama", seed=1).choices[0].message.content
    with single.endless("llama") as begun, single.chat("llama", stream=True, seed=1) as queued:
        with frozen(single.worker("llama")["pid"]):
            heartbeat = next(queued).choices[0]
            assert (heartbeat.delta.content, heartbeat.finish_reason) == ("", None)
            with pytest.raises(openai.APIError, match=r"no progress for 7 s \(--stall-timeout"):
                list(begun)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in queued) == expected


def test_clients_that_give_up_do_not_hide_a_frozen_worker(single):
    single.chat("llama")
    with frozen(single.worker("llama")["pid"]):
        with pytest.raises(openai.APITimeoutError):
            single.client.completions.create(model="llama", prompt="a", timeout=0.5)
        eventually(lambda: single.http.get("/health").status_code == 503)
    eventually(lambda: single.http.get("/health").status_code == 200)
    single.chat("llama")


def test_health_fails_while_the_one_model_is_dead_and_it_comes_back_unasked(single):
    os.kill(single.worker("llama")["pid"], signal.SIGKILL)
    eventually(lambda: single.http.get("/health").status_code == 503)
    eventually(lambda: single.http.get("/health").status_code == 200)
    assert single.states() == {"llama": "loaded"}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_the_front(models, how):
    with Server("--models-dir", models, "--drain-timeout", 0.5) as server:
        server.chat("llama")
        with server.endless("llama") as stream:
            workers = psutil.Process(server.process.pid).children()
            assert len(workers) == 2, "the model's, and a spare"
            server.process.send_signal(how)
            if how != signal.SIGKILL:
                with pytest.raises(openai.APIError, match="shutting down"):
                    list(stream)
            server.process.wait()
        eventually(lambda: all(map(gone, workers)))


def test_sigterm_lets_requests_finish_and_takes_no_new_ones(models):
    with Server("-m", models / "llama", "--drain-timeout", 600) as server:
        short = server.chat("any", stream=True, max_tokens=400, ignore_eos=True)
        with short, server.endless("any"):
            server.process.terminate()
            eventually(lambda: server.http.get("/health").status_code == 503)
            with pytest.raises(openai.InternalServerError, match="shutting down"):
                server.chat("any")
            assert list(short)[-1].choices[0].finish_reason == "length"
        server.process.wait()


def test_sigterm_drains_for_a_bounded_time_and_leaves_nothing(models, tmp_path):
    with Server("-m", models / "llama", "--drain-timeout", 1, TMPDIR=tmp_path) as server:
        with server.endless("any") as endless:
            (worker,) = psutil.Process(server.process.pid).children()
            (tmp_path / f"mlxserve-worker-{worker.pid}-left").mkdir()
            server.process.terminate()
            with pytest.raises(openai.APIError, match="shutting down"):
                list(endless)
        server.process.wait()
    assert gone(worker) and not list(tmp_path.glob("mlxserve*"))


def test_a_model_that_keeps_crashing_backs_off_and_says_why(models, tmp_path):
    folder = checkpoints.copy(models / "llama", tmp_path / "bomb", model_file="own.py")
    (folder / "own.py").write_text("import os; os._exit(3)")
    with Server("--models-dir", tmp_path, "--trust-remote-code") as server:
        with pytest.raises(openai.InternalServerError, match="exited with status 3"):
            server.chat("bomb")
        with pytest.raises(openai.InternalServerError, match="3 crashes in a row") as caught:
            server.chat("bomb")
        assert (caught.value.status_code, caught.value.response.headers["retry-after"]) == (
            503,
            "2",
        )
        assert "3 crashes in a row" in server.models()["bomb"]["status"]["error"]
        assert 'restarts_total{model="bomb"} 3.0' in server.http.get("/metrics").text


def test_the_front_maps_neither_mlx_nor_a_tokenizer(server):
    if not hasattr(psutil.Process, "memory_maps"):
        pytest.skip("psutil cannot list a process's libraries here")

    def libraries(pid):
        paths = [region.path for region in psutil.Process(pid).memory_maps()]
        return {name for name in ("libmlx", "tokenizers") if any(name in path for path in paths)}

    server.chat("llama")
    assert libraries(server.worker("llama")["pid"]) == {"libmlx", "tokenizers"}
    assert libraries(server.process.pid) == set()
