"""The benchmark runs and reports its figures. No speed is asserted."""

import asyncio
import json
import random

import pytest

from mlxserve.bench.client import Timing
from mlxserve.bench.trial import Contestant, Trial
from mlxserve.bench.workloads import concurrent, front
from mlxserve.bench.workloads.contexts import overlapping_rate
from mlxserve.cli.commands import bench
from mlxserve.cli.parser import build_parser
from mlxserve.settings.sources import Config
from tests.support import adapters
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


def test_a_race_against_other_flags(models):
    flags = "--workloads", "prose,schema,reply", "--streams", "1,2", "--against=--no-speculation"
    result = mlxserve("bench", "-m", models / "llama", *SMALL, *flags, "--json")
    report = json.loads(result.stdout)
    plain = report["peers"]["mlxserve --no-speculation"]["figures"]
    assert list(plain) == list(report["figures"])
    assert plain["the same words as the first server"]["median"] == 100
    assert {"prose", "prose, 2 streams", "prose, temperature 0.7"} < set(plain)
    assert plain["prose, a pass"]["runs"] == [1, 1] and plain["a schema of seven keys"]["median"]


def test_adapters_are_compared_with_their_base(models, tmp_path):
    adapters.write_mlx_lm(models / "llama", tmp_path / "tuned")
    flags = "--adapter", tmp_path / "tuned", "--workloads", "adapters", "--repeats", 1, "--json"
    result = mlxserve("bench", "-m", models / "llama", "--reply-tokens", 4, *flags)
    figures = json.loads(result.stdout)["figures"]
    assert {"2 streams on the base", "speed with adapters, against the base's"} < set(figures)
    # A worker of its own would double it.
    assert 100 < figures["weights with adapters, against the base's"]["median"] < 120


def test_a_repeated_reply_is_drafted_and_no_run_is_drafted_from_another(server):
    flags = ["--url", server.url, "-m", "llama", "--streams", 1, "--reply-tokens", 48, "--json"]
    flags += ["--workloads", "repeat,prose,one-copies,coding", "--repeats", 1]
    figures = json.loads(mlxserve("bench", *flags).stdout)["figures"]
    # Both ask the first question of one list.
    assert figures["a repeated reply, a pass"]["median"] > figures["prose, a pass"]["median"]
    assert {"4 streams, one copying", "a coding agent's 20 requests"} < set(figures)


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
    assert "no model 'absent'" in result.stderr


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


def test_unequal_streams_and_a_long_context_on_a_server_that_is_running(server):
    flags = ["--url", server.url, "-m", "llama", "--workloads", "unequal,long:3000"]
    result = mlxserve("bench", *flags, "--reply-tokens", 200, "--repeats", 2, "--json")
    figures = json.loads(result.stdout)["figures"]
    assert list(figures)[:6] == [
        "3 unequal streams, decode",
        "long context",
        "long context, prefill",
        "long context, decode",
        "long context, next turn's first token",
        "long context, next turn cached",
    ]
    assert figures["long context"]["runs"] == pytest.approx([3000, 3000], rel=0.05)
    assert 80 < figures["long context, next turn cached"]["median"] < 100


def test_the_long_context_is_cut_to_the_models_and_serial_streams_get_no_figure(models):
    flags = ["-m", models / "llama", "--context-length", 5000, "--max-batch", 1]
    result = mlxserve("bench", *flags, *SMALL, "--workloads", "unequal,long", "--json")
    figures = json.loads(result.stdout)["figures"]
    assert 4400 < figures["long context"]["median"] < 5000
    assert "3 unequal streams, decode" not in figures
    assert "did not decode the unequal streams together" in result.stderr


def test_a_burst_and_agents_turns(server, monkeypatch, capsys):
    # The tiny models take a token for each letter, which would make the real contexts slow.
    monkeypatch.setattr(concurrent, "_CONTEXT_WORDS", (10, 30, 60, 120))
    flags = ["--url", server.url, "-m", "llama", "--workloads", "burst,turns", "--repeats", "1"]
    bench.main(build_parser().parse_args(["bench", *flags, "--json"]), Config({"model": "llama"}))
    figures = json.loads(capsys.readouterr().out)["figures"]
    assert list(figures)[:6] == [
        "burst",
        "burst, median first token",
        "burst, slowest first token",
        "turns, all",
        "turns, median first token",
        "turns, mean reply",
    ]
    assert figures["turns, mean reply"]["median"] == 24


def test_the_front_under_excess_and_over_many_requests(models, monkeypatch, capsys):
    monkeypatch.setattr(front, "_LARGE_BYTES", 1000)
    monkeypatch.setattr(front, "_ABANDONED_PROMPTS", 2)
    monkeypatch.setattr(front, "_REQUESTS_IN_A_RUN", 6)
    flags = ["--workloads", "front,endurance", "--prompt-tokens", "20", "--repeats", "1", "--json"]
    config = Config({"model": str(models / "llama")})
    bench.main(build_parser().parse_args(["bench", *flags]), config)
    assert {
        "slowest /health, 1.5 million messages",
        "a short reply, after 2 abandoned prompts",
        "workers' memory after 6 requests",
    } < set(json.loads(capsys.readouterr().out)["figures"])


def test_perplexity_shows_what_a_quantized_cache_changes(models):
    flags = "--workloads", "perplexity", "--against=--kv-bits=4", "--json"
    report = json.loads(mlxserve("bench", "-m", models / "llama", *SMALL, *flags).stdout)
    exact = report["figures"]["perplexity"]["runs"]
    quantized = report["peers"]["mlxserve --kv-bits=4"]["figures"]["perplexity"]["runs"]
    assert exact[0] == pytest.approx(exact[1], rel=1e-4)
    assert quantized[0] != pytest.approx(exact[0], rel=1e-4)


def test_burst_and_turns_send_every_server_the_same_prompts_and_none_twice():
    class Recorder:
        def __init__(self, seed):
            self.prompts, self._delays = [], random.Random(seed)

        async def chat(self, question, max_tokens, history=()):
            self.prompts.append((*(message["content"] for message in history), question))
            # Each server answers in another order.
            for _ in range(self._delays.randrange(9)):
                await asyncio.sleep(0)
            return Timing(0, 1, 2, 0, max_tokens, text="reply")

    first, second = Recorder(1), Recorder(2)
    for client in (first, second):
        trial = Trial(Contestant("any", client), None, random.Random(0))
        for workload in [concurrent.burst, concurrent.turns] * 2:
            asyncio.run(workload(trial))
    assert first.prompts != second.prompts and set(first.prompts) == set(second.prompts)
    assert len(set(first.prompts)) == 2 * (64 + 4 * 4)
    assert max(map(len, first.prompts)) == 8


def stream(arrivals, tokens_per_chunk=1):
    tokens = 1 + (len(arrivals) - 1) * tokens_per_chunk
    return Timing(0, arrivals[0], arrivals[-1], 0, tokens, arrivals=arrivals)


def test_only_the_time_in_which_every_stream_decodes_is_counted():
    # Slow beside the other's prefill, and then a token a second.
    early = stream([0, 50, *range(100, 111)])
    # Two tokens a second, and faster once it is alone.
    late = stream([*range(100, 111), 110.1, 110.2], tokens_per_chunk=2)
    assert overlapping_rate([early, late], 10) == 3
    assert overlapping_rate([early, late], 11) is None
    assert overlapping_rate([early, stream([111, 112])], 0) is None
