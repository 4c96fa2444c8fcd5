"""Images, videos and audio through Generate."""

import threading

import numpy as np
import pytest

from mlxserve.api.dialects.openengine import openengine_pb2 as pb
from tests.support.fleet import Fleet, Reply, item, refusal
from tests.support.media import asking, clip, data_uri, encoded, noise, part
from tests.support.server import Server, eventually
from tests.support.speech import PARAGRAPH, SENTENCE, chirps, plain, recording, spoken
from tests.support.vision import QWEN_IMAGE
from tests.support.web import Site

FIRST, SECOND = encoded(noise(1)), encoded(noise(2), "JPEG")
CLIP = clip([noise(seed) for seed in range(4)])
SOUND = recording(chirps(1))
SCORED = {"return_output_logprobs": True}


@pytest.fixture(scope="module")
def fleet(models, whisper):
    folders = "--models-dir", models, "--models-dir", whisper.parents[1]
    flags = "--grpc-port", 0, "--allow-private-urls", "--media-memory", "20MB"
    with Server(*folders, *flags) as server, Fleet(server) as client:
        yield client


def reserved(fleet):
    return fleet.load().attributes["media_reserved_bytes"]


def templated(server, model, messages):
    """Return the rendered prompt, as text and as token ids."""
    body = {"model": model, "messages": messages}
    text = server.http.post("/apply-template", json=body).json()["prompt"]
    return text, server.http.post("/tokenize", json=body | {"content": text}).json()["tokens"]


def over_http(server, model, messages):
    """Return the prompt's length and the reply's log-probabilities, from a chat completion."""
    options = {"temperature": 0, "logprobs": True, "ignore_eos": True}
    reply = server.chat(model, messages, **options)
    return reply.usage.prompt_tokens, [entry.logprob for entry in reply.choices[0].logprobs.content]


def assert_same(reply, expected):
    assert reply.usage.prompt_tokens == expected[0]
    assert [token.logprob for token in reply.outputs[0]] == pytest.approx(expected[1], abs=1e-3)


@pytest.mark.parametrize(
    ("model", "media"),
    [
        ("qwen3-vl", [("image", FIRST)]),
        ("gemma3-vl", [("image", FIRST), ("image", SECOND)]),
        ("qwen3-vl", [("image", SECOND), ("video", CLIP), ("image", FIRST)]),
        ("gemma4-vl", [("audio", SOUND), ("image", FIRST), ("audio", SOUND)]),
    ],
    ids=["picture", "two pictures", "clip", "sound"],
)
def test_every_source_gives_what_a_chat_gives(fleet, model, media):
    messages = asking("Look ", *(part(*spec) for spec in media), "What is it?")
    text, ids = templated(fleet.server, model, messages)
    expected = over_http(fleet.server, model, messages)
    with Site({f"/{index}": content for index, (_, content) in enumerate(media)}) as site:
        for prompt, items in (
            (text, [item(*spec) for spec in media]),
            (ids, [item(kind, data_uri=data_uri(content)) for kind, content in media]),
            (ids, [item(kind, url=f"{site.url}/{index}") for index, (kind, _) in enumerate(media)]),
        ):
            assert_same(fleet.generate(model, prompt, media=items, response=SCORED), expected)
    assert reserved(fleet) == 0


def test_a_clip_takes_a_pictures_place_where_there_is_none_for_video(fleet):
    info = fleet.call("GetModelInfo", model="gemma3-vl")
    assert dict(info.extra["placeholders"]) == {"image": "<boi>", "video": "<boi>"}
    head, tail = templated(fleet.server, "gemma3-vl", asking("@Why?"))[0].split("@")
    reply = fleet.generate(
        "gemma3-vl", f"{head}<boi>{tail}", media=[item("video", CLIP)], response=SCORED
    )
    assert_same(reply, over_http(fleet.server, "gemma3-vl", asking(part("video", CLIP), "Why?")))


def test_items_are_fetched_at_once_and_keep_their_order(fleet):
    second_is_sent = threading.Event()

    def first(handler):
        handler.reply(200 if second_is_sent.wait(30) else 404, SOUND)

    def second(handler):
        handler.reply(200, FIRST)
        second_is_sent.set()

    messages = asking(part("audio", SOUND), part("image", FIRST), "Well?")
    text, _ = templated(fleet.server, "gemma4-vl", messages)
    with Site({"/1": first, "/2": second}) as site:
        items = [item("audio", url=f"{site.url}/1"), item("image", url=f"{site.url}/2")]
        reply = fleet.generate("gemma4-vl", text, media=items, response=SCORED)
    assert_same(reply, over_http(fleet.server, "gemma4-vl", messages))
    status, message = refusal(
        fleet.start, "gemma4-vl", text, media=[item("image", FIRST), item("audio", SOUND)]
    )
    assert status == "INVALID_ARGUMENT" and "`media[0]` is image" in message


def test_a_uuid_is_part_of_an_items_identity_and_never_all_of_it(fleet):
    def cached(content, uuid):
        media = [item("image", content, uuid=uuid)]
        reply = fleet.generate("qwen3-vl", f"uuid{QWEN_IMAGE}?", media=media)
        return reply.usage.cached_prompt_tokens == reply.usage.prompt_tokens - 1

    hits = [cached(FIRST, "a"), cached(FIRST, "a"), cached(FIRST, "b"), cached(SECOND, "a")]
    assert hits == [False, True, False, False]


@pytest.mark.parametrize(
    ("prompt", "media", "words"),
    [
        (QWEN_IMAGE + "?", [], "0 item(s), and the prompt 1"),
        ("?", [item("image", FIRST)], QWEN_IMAGE),
        (QWEN_IMAGE + "<|image_pad|>", [item("image", FIRST)], "incomplete"),
        (QWEN_IMAGE + "?", [item("image", b"not a picture")], "media[0]"),
        (QWEN_IMAGE + "?", [item("image", data_uri="/etc/hosts")], "data:TYPE"),
        (QWEN_IMAGE + "?", [item("image", encoded(noise(0, 2000, 2000)))] * 40, "--media-memory"),
    ],
    ids=[
        "no item",
        "no placeholder",
        "half of one",
        "undecodable",
        "not a data URI",
        "over budget",
    ],
)
def test_bad_media_is_invalid(fleet, prompt, media, words):
    status, message = refusal(fleet.start, "qwen3-vl", prompt, media=media)
    assert status == "INVALID_ARGUMENT" and words in message
    assert reserved(fleet) == 0


def test_modalities_are_checked_before_any_fetch(fleet):
    with Site({"/1": FIRST}) as site:
        media = [item(kind, url=f"{site.url}/1") for kind in ("image", "audio")]
        for model, prompt in (("qwen3-vl", "?"), ("openai/whisper-tiny", ""), ("llama", "?")):
            assert (
                refusal(fleet.start, model, prompt, media=media, stopping={})[0] == "UNIMPLEMENTED"
            )
        assert not site.seen


@pytest.mark.parametrize("ending", ["503", "404", "abort", "leave"])
def test_memory_is_released_on_every_path(fleet, ending):
    go_on = threading.Event()

    def slow(handler):
        handler.reply(200, FIRST[:10], content_length=str(2**20))
        site.closing.wait()

    def sibling(handler):
        go_on.wait(30)
        handler.reply(int(ending) if ending.isdigit() else 200, FIRST)

    with Site({"/slow": slow, "/sibling": sibling}) as site:
        media = [item("image", url=f"{site.url}/{name}") for name in ("slow", "sibling")]
        stream = fleet.start("qwen3-vl", QWEN_IMAGE * 2 + "?", media=media, request_id=ending)
        eventually(lambda: reserved(fleet) >= 2**20)
        go_on.set()
        if ending == "abort":
            assert fleet.call("Abort", request_id=ending).status == pb.ABORT_STATUS_ABORTED
        elif ending == "leave":
            stream.cancel()
        statuses = {"503": "FAILED_PRECONDITION", "404": "INVALID_ARGUMENT"}
        assert stream.code().name == statuses.get(ending, "CANCELLED")
        eventually(lambda: reserved(fleet) == 0)


def transcribe(fleet, media, prompt="", **fields):
    return fleet.generate("openai/whisper-tiny", prompt, media=[media], **{"stopping": {}} | fields)


@pytest.fixture(scope="module")
def speech():
    return spoken(SENTENCE)


def test_whisper_transcribes_real_speech_from_each_source(fleet, speech):
    formats = ("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame")
    wav, flac, mp3 = (recording(speech, *format, rate=44100) for format in formats)
    task = "<|startoftranscript|><|en|><|transcribe|>"
    with Site({"/a": mp3}) as site:
        for prompt, source in (
            ("", {"content": wav}),
            (task, {"data_uri": data_uri(flac)}),
            (task + "<|notimestamps|>", {"url": f"{site.url}/a"}),
        ):
            reply = transcribe(fleet, item("audio", **source), prompt)
            assert plain(reply.text) == plain(SENTENCE)
            assert reply.usage.completion_tokens == len(reply.tokens) > 7
            assert reply.finished[0].stop_match.eos_token_id == 50257


def test_an_mp3_that_is_shorter_than_it_says_leaves_the_budget_at_zero(fleet):
    padded = np.concatenate([spoken(PARAGRAPH), np.zeros(60 * 16000)])
    whole = recording(padded, "mp3", "libmp3lame")
    reply = transcribe(fleet, item("audio", whole[: len(whole) // 5]), stopping={"max_tokens": 5})
    assert len(reply.tokens) == 5 and reply.finished[0].reason == pb.FINISH_REASON_LENGTH
    assert plain(reply.text) and plain(PARAGRAPH).startswith(plain(reply.text))
    assert reserved(fleet) == 0


def test_whisper_declares_what_it_refuses(fleet):
    info = fleet.call("GetModelInfo", model="openai/whisper-tiny")
    assert info.HasField("supports_token_ids_input") and not info.supports_token_ids_input
    assert list(info.extra["trtllm_supported_modalities"]) == ["audio"]
    assert info.max_context_length == 448 and not info.generation.output_logprobs.supported
    for fields, status in (
        ({"prompt": [50258]}, "UNIMPLEMENTED"),
        ({"response": SCORED}, "UNIMPLEMENTED"),
        ({"sampling": {"num_sequences": 2}}, "UNIMPLEMENTED"),
        ({"prompt": "Transcribe this"}, "INVALID_ARGUMENT"),
        ({"prompt": "<|zz|>"}, "INVALID_ARGUMENT"),
        ({"media": []}, "INVALID_ARGUMENT"),
        ({"media": [item("audio", b"noise")]}, "INVALID_ARGUMENT"),
    ):
        usual = {"prompt": "", "stopping": {}, "media": [item("audio", SOUND)]}
        assert refusal(fleet.start, "openai/whisper-tiny", **usual | fields)[0] == status


def test_a_transcription_can_be_aborted(fleet, speech):
    media = [item("audio", recording(np.tile(speech, 40)))]
    stream = fleet.start("openai/whisper-tiny", "", media=media, stopping={}, request_id="long")
    stream.initial_metadata()
    fleet.call("Abort", request_id="long")
    assert Reply(stream).finished[0].reason == pb.FINISH_REASON_CANCELLED
    eventually(lambda: reserved(fleet) == 0 and not fleet.load().running_requests)
