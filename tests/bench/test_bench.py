"""The benchmark runs and reports its figures. No speed is asserted."""

import json

from tests.support.server import mlxserve

SMALL = ["--prompt-tokens", 20, "--reply-tokens", 16, "--repeats", 2]
EVERY = ["--workloads", "prompt,streams,copy,sampled,pause,grammar"]


def test_it_starts_a_server_and_reports_every_figure(models):
    report = json.loads(mlxserve("bench", "-m", models / "llama", *SMALL, *EVERY, "--json").stdout)
    figures = report["figures"]
    assert list(figures) == [
        "prefill",
        "first token, cold",
        "first token, cached",
        "decode",
        "1 stream",
        "4 streams",
        "16 streams",
        "copying code",
        "1 stream, temperature 1",
        "16 streams, top-p 0.95",
        "longest pause in a prefill",
        "decode with a schema, against without",
        "peak memory",
        "peak MLX memory",
    ]
    assert len(figures["16 streams"]["runs"]) == 2
    assert (report["model"], report["reply_tokens"]) == ("llama", 16)
    assert "cores" in report["machine"]


def test_a_table_for_a_server_that_is_running(server):
    result = mlxserve(
        "bench",
        "--url",
        f"{server.url}/v1",
        "-m",
        "qwen3-vl",
        "--streams",
        3,
        "--pictures",
        1,
        *SMALL,
    )
    assert "first token, seen pictures (s)" in result.stdout
    assert "3 streams (tokens/s)" in result.stdout
    assert "first token, cached (s)" in result.stdout


def test_agents_turns_come_from_the_cache_of_a_recurrent_model(server):
    flags = ["--url", server.url, "-m", "qwen3.5", "--agents", "short", "--repeats", 1, "--json"]
    figures = json.loads(mlxserve("bench", *flags).stdout)["figures"]
    assert min(figures[f"{agent}, cached"]["median"] for agent in ("Claude Code", "Codex")) > 90


def test_a_refusal_is_passed_on(server):
    result = mlxserve("bench", "--url", server.url, "-m", "absent")
    assert result.returncode == 1
    assert "answered 404" in result.stderr


def test_grpc_beside_http(models):
    flags = ["-m", models / "llama", *SMALL, "--workloads", "grpc", "--streams", 2, "--json"]
    figures = json.loads(mlxserve("bench", *flags).stdout)["figures"]
    assert [len(figures[f"2 streams over {way}"]["runs"]) for way in ("HTTP", "gRPC")] == [4, 4]


def test_an_embedding_model_gets_its_own_workload(models):
    report = json.loads(mlxserve("bench", "-m", models / "bert", "--repeats", 1, "--json").stdout)
    assert list(report["figures"])[:2] == ["embedding in one request", "embedding one by one"]


def test_a_workload_that_the_model_cannot_do(models):
    result = mlxserve("bench", "-m", models / "llama", "--workloads", "embed")
    assert (result.returncode, "llama is a chat model" in result.stderr) == (1, True)
