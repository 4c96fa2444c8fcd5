"""Conversations through the official client: scripted, and on real Whisper and SmolLM2."""

import base64
import io
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from PIL import Image

from tests.support import families, tts
from tests.support.server import Server, eventually
from tests.support.speech import RATE, connect, plain, spoken
from tests.support.talk import converse, words_of

ANSWER = "It is **four** in the end, as I see it. Look:\n```python\nprint(4)\n```\nThat is all 🙂"
QUESTION = "What is the capital of France?"
STORY = "Tell me a very long story about a dog."
WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    """A server with a scripted chat model and one voice."""
    folder = tmp_path_factory.mktemp("studio")
    families.build(folder / "scripted", "qwen3", f"<think>\nA secret.\n</think>\n\n{ANSWER}")
    tts.build_qwen3(folder / "voice")
    flags = "--models-dir", folder, "--models-max", 1
    with Server(*flags) as server:
        server.folder = folder
        yield server


@pytest.fixture(scope="module")
def real(studio, whisper, smollm):
    """The same server, with real weights beside those."""
    (studio.folder / "whisper").symlink_to(whisper)
    (studio.folder / "smollm").symlink_to(smollm)
    return studio


def sound_of(server, text):
    options = {"model": "tts-1", "voice": "ryan", "response_format": "pcm"}
    return server.client.audio.speech.create(input=text, **options).content


def test_an_answer_is_spoken_without_its_reasoning_or_markup(studio):
    with converse(studio, "scripted", reasoning={"effort": "low"}) as talker:
        question = talker.write("How many?")
        response = talker.respond()
    assert (response["status"], words_of(response)) == ("completed", ANSWER)
    passages = [event["delta"] for event in talker.of("transcript.delta")]
    assert passages[0] == "It is **four** in the end, "
    assert "".join(passages) == ANSWER
    assert talker.of("conversation.item.done")[-1]["previous_item_id"] == question["id"]
    # The tiny voice takes a time that depends only on the text's length.
    said = ["It is four in the end,", "as I see it. Look:", "That is all"]
    assert len(talker.audio(response)) == sum(len(sound_of(studio, text)) for text in said)
    assert "secret" not in json.dumps(talker.events)


def test_text_is_read_verbatim_in_pcm_or_g711(studio):
    """This is how the Agents SDK's VoicePipeline speaks."""

    def read(talker, text, kind):
        response = talker.respond(
            instructions="Read the user text aloud verbatim. Do not add any other words.",
            input=[{"role": "user", "content": [{"type": "input_text", "text": text}]}],
            audio={"output": {"format": {"type": kind}}},
        )
        assert (response["status"], words_of(response)) == ("completed", text)
        return talker.audio(response)

    with converse(studio, "gpt-realtime-2.1-mini") as talker:
        pcm = read(talker, "Hi.", "audio/pcm")
        assert len(pcm) == len(sound_of(studio, "Hi."))
        loudness = np.frombuffer(pcm, "<i2").std()
        for kind, codec in (("audio/pcmu", "pcm_mulaw"), ("audio/pcma", "pcm_alaw")):
            decoder = av.CodecContext.create(codec, "r")
            decoder.sample_rate, decoder.layout = 8000, "mono"
            (frame,) = decoder.decode(av.Packet(read(talker, "Hi.", kind)))
            assert frame.samples == pytest.approx(len(pcm) / 6, abs=20)
            assert loudness / 20 < frame.to_ndarray().std() < loudness * 2
        assert set(read(talker, "🙂", "audio/pcm")) == {0}


def test_one_bad_value_leaves_the_rest_of_an_update(studio):
    with converse(studio, "scripted") as talker:
        detection = {"type": "psychic_vad", "silence_duration_ms": 700}
        updated = talker.configure(
            instructions="Be brief.",
            audio={"input": {"turn_detection": detection}, "output": {"voice": "nobody"}},
            novelty=1,
        )
        session = updated["session"]
        assert session["instructions"] == "Be brief."
        assert session["audio"]["input"]["turn_detection"]["silence_duration_ms"] == 700
        assert {notice["param"] for notice in updated["notices"]} == {
            "audio.input.turn_detection.type",
            "audio.output.voice",
            "novelty",
        }
        fields = {"model": "scriptid", "output_modalities": ["text"]}
        assert "did you mean" in talker.refusal(type="session.update", session=fields)["message"]
        assert talker.next()["session"]["output_modalities"] == ["text"]
        assert talker.refusal(type="response.cancel")["code"] == "response_cancel_not_active"
        assert talker.refusal(type="conversation.item.delete", item_id="x")["param"] == "item_id"
        talker.write("How many?")
        response = talker.respond(conversation="none", metadata={"a": "b"}, max_output_tokens=9)
        assert (response["status"], response["metadata"]) == ("incomplete", {"a": "b"})
        kept = [event["item"]["role"] for event in talker.of("conversation.item.added")]
        assert kept == ["user"]
    eventually(lambda: "an event failed with model_not_found" in studio.log)


def test_with_no_voice_it_answers_a_picture_in_text_and_says_why(server):
    file = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(file, "PNG")

    def picture(content):
        url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
        content = [{"type": "input_image", "image_url": url}]
        return {"type": "message", "role": "user", "content": content}

    with converse(server, "gemma4-vl", max_output_tokens=1) as talker:
        assert talker.events[0]["session"]["output_modalities"] == ["text"]
        error = talker.refusal(type="conversation.item.create", item=picture(b"nothing"))
        assert error["param"] == "item.content[0]"
        talker.write("What is this?")
        without = talker.respond(conversation="none")
        talker.add(**picture(file.getvalue()))
        response = talker.respond()
    assert response["output_modalities"] == ["text"]
    assert response["usage"]["input_tokens"] > without["usage"]["input_tokens"] + 4
    assert "no text-to-speech model" in talker.events[-1]["notices"][0]["message"]


def test_a_spoken_turn_and_then_a_tool_call(real):
    with converse(real, "smollm", temperature=0, max_output_tokens=12) as talker:
        talker.say(QUESTION)
        first = talker.until("response.done")["response"]
        assert plain(talker.of("transcription.completed")[0]["transcript"]) == plain(QUESTION)
        assert "Paris" in words_of(first)
        assert talker.audio(first)
        # Only the end of the question can be missing from the cache.
        usage = first["usage"]
        assert usage["input_token_details"]["cached_tokens"] > usage["input_tokens"] - 16

        talker.configure(tools=[WEATHER], output_modalities=["text"])
        audio = base64.b64encode(spoken("And how is the weather there?").tobytes()).decode()
        asked = talker.add(
            type="message", role="user", content=[{"type": "input_audio", "audio": audio}]
        )
        assert "weather" in asked["content"][0]["transcript"]
        choice = {"type": "function", "name": "weather"}
        (call,) = talker.respond(tool_choice=choice, max_output_tokens=60)["output"]
        assert json.loads(call["arguments"]) == {"city": "Paris"}
        assert talker.of("arguments.done")[0]["call_id"] == call["call_id"]
        talker.add(type="function_call_output", call_id=call["call_id"], output="It is 17 degrees.")
        talker.write("How many degrees is it?")
        assert "17" in words_of(talker.respond(tool_choice="none", max_output_tokens=20))


def test_speaking_over_an_answer_stops_it_and_keeps_what_was_heard(real):
    detection = {"type": "semantic_vad", "create_response": False}
    with converse(real, "smollm", audio={"input": {"turn_detection": detection}}) as talker:
        talker.configure(instructions="Tell long stories.", temperature=0)
        talker.write(STORY)
        talker.link.response.create()
        talker.until("output_audio_transcript.delta")
        second = talker.until("output_audio_transcript.delta")
        first_passage = talker.of("transcript.delta")[0]["delta"]
        heard_ms = len(talker.audio({"id": second["response_id"]})) // 48 + 1
        refusal = talker.refusal(type="response.create")
        assert refusal["code"] == "conversation_already_has_active_response"

        # A second of silence after "about" is not the end of a turn.
        talker.say("Please tell me about")
        response = talker.until("response.done")["response"]
        assert response["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
        talker.say("the weather.", silence=2.5)
        transcript = talker.until("transcription.completed")["transcript"]
        assert plain(transcript) == "please tell me about the weather"

        probe = {"conversation": "none", "output_modalities": ["text"], "max_output_tokens": 1}
        before = talker.respond(**probe)["usage"]["input_tokens"]
        truncate = talker.link.conversation.item.truncate
        truncate(item_id=second["item_id"], content_index=0, audio_end_ms=heard_ms)
        assert talker.item(second["item_id"])["content"][0]["transcript"] == first_passage.strip()
        assert talker.respond(**probe)["usage"]["input_tokens"] < before


def test_a_worker_that_dies_fails_one_response_and_a_client_that_leaves_frees_all(real):
    pool = ThreadPoolExecutor()
    with converse(real, "smollm", instructions="Tell long stories.", temperature=0) as talker:
        talker.write(STORY)
        talker.link.response.create(response={"output_modalities": ["text"]})
        talker.until("output_text.delta")
        os.kill(real.worker("smollm")["pid"], signal.SIGKILL)
        failed = talker.until("response.done")["response"]
        assert "signal 9" in failed["status_details"]["error"]["message"]
        assert failed["output"][0]["status"] == "incomplete"

        talker.write(STORY)
        talker.link.response.create()
        talker.until("output_audio.delta")
        talker.link.response.cancel()
        assert talker.until("response.done")["response"]["status"] == "cancelled"
        # An unload does not wait for the conversation to end.
        assert real.http.post("/models/unload", json={"model": "voice"}).is_success

        # There is room for one chat model, and the conversation keeps it between its turns.
        pid, rival = real.worker("smollm")["pid"], pool.submit(real.chat, "scripted")
        eventually(lambda: "mlxserve_waiting_for_room 1" in real.http.get("/metrics").text)
        talker.write(STORY)
        talker.link.response.create(response={"output_modalities": ["text"]})
        talker.until("output_text.delta")
        assert (real.worker("smollm")["pid"], rival.done()) == (pid, False)
    assert rival.result().choices
    pool.shutdown()
    eventually(lambda: "SOCKET /v1/realtime, smollm, a response failed with" in real.log)
    assert " failed RESPONSE /v1/realtime" in real.log
    assert " cancelled RESPONSE /v1/realtime" in real.log


def test_semantic_vad_ends_a_finished_turn_in_a_transcription_session(real):
    with connect(real, intent="transcription") as socket:
        detection = {"type": "semantic_vad"}
        socket.update(transcription={"model": "gpt-transcribe"}, turn_detection=detection)
        speech = spoken(QUESTION)
        socket.append(np.concatenate([speech, np.zeros(RATE, "<i2")]))
        assert socket.until("speech_stopped")["audio_end_ms"] < 1000 * len(speech) / RATE + 500
        assert plain(socket.until("completed")["transcript"]) == plain(QUESTION)
