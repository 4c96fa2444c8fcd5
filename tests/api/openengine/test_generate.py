"""Generate and Abort with text, through a real channel."""

import json
import re

import numpy as np
import pytest

from mlxserve.api.dialects.openengine import openengine_pb2 as pb
from tests.support import checkpoints
from tests.support.fleet import Reply, item, refusal
from tests.support.server import eventually

PROMPT = "A prompt that is long enough to cross a window of sixteen. " * 3
SCORED = {"return_output_logprobs": True, "output_candidates": {"top_n": 3}}


def tokenize(server, model, text):
    return server.http.post("/tokenize", json={"model": model, "content": text}).json()["tokens"]


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "seed": 2**63 + 5}])
def test_text_and_ids_give_what_http_gives(server, fleet, sampling):
    options = {"max_tokens": 12, "ignore_eos": True, "min_tokens": 12}
    (over_http,) = server.complete("llama", PROMPT, logprobs=3, **options, **sampling).choices
    for prompt in (PROMPT, tokenize(server, "llama", PROMPT)):
        reply = fleet.generate(
            "llama", prompt, sampling=sampling, stopping=options, response=SCORED
        )
        (tokens,) = reply.outputs
        assert reply.text == over_http.text
        assert [token.token for token in tokens] == over_http.logprobs.tokens
        assert [token.logprob for token in tokens] == pytest.approx(
            over_http.logprobs.token_logprobs, abs=1e-3
        )
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(PROMPT), 12)
        assert reply.finished[0].reason == pb.FINISH_REASON_LENGTH
        for token in tokens:
            assert [other.rank for other in token.candidates] == [1, 2, 3]
            assert token.rank > 3 or token.candidates[token.rank - 1].token_id == token.token_id


def test_a_fleets_router_gets_ids_and_no_text(fleet):
    reply = fleet.generate("llama", [5, 6, 7], extra={"detokenize": False, "unknown": 1})
    assert reply.tokens == fleet.generate("llama", [5, 6, 7]).tokens
    assert len(reply.tokens) == 4 and not reply.text and not reply.outputs[0][0].token


@pytest.mark.parametrize("model", ["llama", "qwen3.5"])
def test_a_prompt_is_scored_as_its_tokens_were_when_they_were_sampled(fleet, model):
    start, stopping = [9, 8, 7], {"max_tokens": 150, "ignore_eos": True}
    sampling = {"temperature": 1, "seed": 1}
    drawn = fleet.generate(model, start, sampling=sampling, stopping=stopping, response=SCORED)
    expected = [token.logprob for token in drawn.outputs[0]]
    for first in (0, 140):
        asked = {"return_prompt_logprobs": True, "prompt_logprob_start": first}
        reply = fleet.generate(
            model,
            start + drawn.tokens,
            sampling={"num_sequences": 2},
            response=asked | {"prompt_candidates": {"top_n": 2}},
        )
        assert [token.token_id for token in reply.prompt] == start + drawn.tokens
        scored = [token for token in reply.prompt if token.HasField("logprob")]
        assert len(scored) == 153 - max(first, 1) and len(scored[0].candidates) == 2
        assert np.allclose(
            [token.logprob for token in scored][-150:], expected[-len(scored) :], atol=2e-3
        )
        assert (reply.usage.cached_prompt_tokens > 100) == bool(first)


def test_several_sequences_each_finish_once(fleet):
    reply = fleet.generate("llama", sampling={"num_sequences": 3, "temperature": 1, "seed": 4})
    assert len({tuple(token.token_id for token in output) for output in reply.outputs}) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 12)


@pytest.mark.parametrize(
    ("stopping", "text", "match"),
    [
        ({}, checkpoints.RECITAL, "eos_token_id"),
        ({"conditions": [{"stop_text": "STOP"}]}, "ď日本🙂 ab ", "stop_text"),
        (
            {"conditions": [{"stop_text": "ST"}], "include_stop_in_output": True},
            "ď日本🙂 ab ST",
            "stop_text",
        ),
        (
            {"conditions": [{"stop_text": "ST"}], "min_tokens": 20},
            "ď日本🙂 ab STOP cd ",
            "stop_text",
        ),
        ({"conditions": [{"stop_token_id": ord("O")}]}, "ď日本🙂 ab ST", "stop_token_id"),
        (
            {"conditions": [{"stop_token_id": ord("O")}], "include_stop_in_output": True},
            "ď日本🙂 ab STO",
            "stop_token_id",
        ),
    ],
)
def test_what_stopped_it_is_named(fleet, stopping, text, match):
    reply = fleet.generate("reciter", "a", stopping=stopping)
    assert reply.text == text
    assert reply.finished[0].stop_match.WhichOneof("match") == match
    if match == "stop_token_id":
        assert bytes(reply.tokens).decode() == text


def test_min_tokens_holds_off_the_end_but_not_a_grammars(fleet):
    length = len(fleet.generate("reciter", "a", stopping={}).tokens)
    longer = fleet.generate("reciter", "a", stopping={"min_tokens": length + 3, "max_tokens": 40})
    assert len(longer.tokens) > length + 3
    bound = fleet.generate("llama", stopping={"min_tokens": 9}, guided={"regex": "ab"})
    assert bound.text == "ab"


@pytest.mark.parametrize(
    ("guided", "pattern"),
    [
        ({"json_schema": json.dumps({"enum": [[1], [2]]})}, r"\[\s*[12]\s*\]"),
        ({"regex": "[ab]{3}", "backend": "xgrammar"}, "[ab]{3}"),
        ({"ebnf_grammar": 'root ::= "x" [0-3]'}, "x[0-3]"),
        ({"choice": {"choices": ["yes", "no"]}}, "yes|no"),
        ({"json_object": {}}, r"(?s)\{.*"),
    ],
)
def test_guided_decoding(fleet, guided, pattern):
    reply = fleet.generate("llama", guided=guided, stopping={"max_tokens": 80})
    assert re.fullmatch(pattern, reply.text)


def test_the_cache_can_be_salted_or_bypassed(fleet):
    def cached(**kv):
        return fleet.generate("llama", "salted " + PROMPT, kv=kv).usage.cached_prompt_tokens

    whole = len(PROMPT) + 6
    assert [cached(cache_salt="a"), cached(cache_salt="a"), cached(cache_salt="b")] == [0, whole, 0]
    assert cached(cache_salt="c", bypass_prefix_cache=True) == 0
    assert cached(cache_salt="c") == whole
    assert cached(cache_salt="c", bypass_prefix_cache=True) == 0


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"request_id": ""}, "INVALID_ARGUMENT", "request_id"),
        ({"model": "absent"}, "NOT_FOUND", "absent"),
        ({"prompt": ""}, "INVALID_ARGUMENT", "no tokens"),
        ({"prompt": [2**32 - 1]}, "INVALID_ARGUMENT", "token id"),
        ({"model": "reciter", "prompt": "a" * 99}, "INVALID_ARGUMENT", "too long"),
        ({"sampling": {"num_sequences": 0}}, "INVALID_ARGUMENT", "num_sequences"),
        ({"sampling": {"num_sequences": 2**32 - 1}}, "INVALID_ARGUMENT", "--max-choices"),
        ({"sampling": {"temperature": float("nan")}}, "INVALID_ARGUMENT", "temperature"),
        ({"sampling": {"top_p": 2}}, "INVALID_ARGUMENT", "top_p"),
        ({"stopping": {"max_tokens": 0}}, "INVALID_ARGUMENT", "max_tokens"),
        ({"stopping": {"max_tokens": 1, "min_tokens": 2}}, "INVALID_ARGUMENT", "min_tokens"),
        ({"stopping": {"conditions": [{}]}}, "INVALID_ARGUMENT", "conditions"),
        ({"guided": {"json_schema": "{"}}, "INVALID_ARGUMENT", "guided.json_schema"),
        ({"guided": {"regex": "("}}, "INVALID_ARGUMENT", "guided.regex"),
        ({"guided": {"structural_tag": "{}"}}, "UNIMPLEMENTED", "structural_tag"),
        ({"response": SCORED | {"output_candidates": {"all": {}}}}, "UNIMPLEMENTED", "top_n"),
        ({"kv": {"session": {"session_id": "s"}}}, "UNIMPLEMENTED", "aggregated"),
        ({"lora_name": "x"}, "FAILED_PRECONDITION", "--adapter"),
        ({"media": [item("image", b"x")]}, "UNIMPLEMENTED", "takes no pictures"),
        ({"media": [{"raw_bytes": b"x"}]}, "INVALID_ARGUMENT", "modality"),
        ({"media": [item("image")]}, "INVALID_ARGUMENT", "source"),
        ({"metadata": [("openengine-priority", "1")] * 2}, "INVALID_ARGUMENT", "repeated"),
        ({"metadata": [("openengine-priority", "1_0")]}, "INVALID_ARGUMENT", "whole number"),
        ({"metadata": [("openengine-target-dp-rank", "1")]}, "INVALID_ARGUMENT", "dp-rank"),
        ({"metadata": [("openengine-routing-key", "")]}, "INVALID_ARGUMENT", "empty"),
    ],
)
def test_refusals_are_statuses(fleet, fields, status, words):
    code, message = refusal(fleet.start, **{"model": "llama"} | fields)
    assert code == status and words in message


def test_bytes_that_are_no_message_are_invalid(fleet):
    stub = fleet.channel.unary_stream("/openengine.v1.Inference/Generate")
    assert refusal(stub, b"\x0a\x05\xff")[0] == "INVALID_ARGUMENT"


def test_abort(fleet):
    stream = fleet.endless("llama", request_id="one", sampling={"num_sequences": 2})
    assert refusal(fleet.start, "llama", request_id="one")[0] == "ALREADY_EXISTS"
    assert fleet.call("Abort", request_id="one").status == pb.ABORT_STATUS_ABORTED
    reply = Reply(stream, 2)
    assert {finished.reason for finished in reply.finished.values()} == {pb.FINISH_REASON_CANCELLED}
    assert reply.usage.completion_tokens == sum(map(len, reply.outputs))
    assert fleet.call("Abort", request_id="one").status == pb.ABORT_STATUS_ALREADY_FINISHED
    assert fleet.generate("llama", request_id="one").tokens
    assert refusal(fleet.call, "Abort")[0] == "INVALID_ARGUMENT"
    assert refusal(fleet.call, "Abort", request_id="never")[0] == "NOT_FOUND"
    assert refusal(fleet.call, "Abort", kv_session={"session_id": "s"})[0] == "NOT_FOUND"


def test_abort_all_and_a_client_that_leaves_free_the_engine(fleet):
    streams = [fleet.endless("llama") for _ in range(3)]
    eventually(lambda: fleet.load().running_requests == 3)
    streams.pop().cancel()
    eventually(lambda: fleet.load().running_requests == 2)
    fleet.call("Abort", all_requests={})
    assert all(Reply(stream).finished[0].reason == pb.FINISH_REASON_CANCELLED for stream in streams)
    eventually(lambda: fleet.load().running_requests == 0)
