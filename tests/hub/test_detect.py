"""A model lists an input only if it can really take it."""

import mlx.core as mx
import openai
import pytest

from tests.support import checkpoints, reference, vision
from tests.support.media import asking, noise, part, picture
from tests.support.server import Server
from tests.support.speech import chirps, recording

VISION_INPUTS = ["text", "image", "video"]


@pytest.fixture(scope="module")
def incomplete(models, tmp_path_factory):
    """A server of copies of one vision model, most of them missing something that images need."""
    folder, source = tmp_path_factory.mktemp("incomplete"), models / "gemma3-vl"
    checkpoints.copy(source, folder / "whole")
    checkpoints.copy(source, folder / "no-config", vision_config=None)
    checkpoints.copy(source, folder / "cross-attention", model_type="mllama")
    (checkpoints.copy(source, folder / "no-processor") / "preprocessor_config.json").unlink()
    odd = checkpoints.copy(source, folder / "odd-processor") / "preprocessor_config.json"
    checkpoints.write_json(odd, size="large")
    weights = mx.load(str(source / "model.safetensors"))
    language = {
        name: weight for name, weight in weights.items() if name.startswith("language_model")
    }
    towerless = checkpoints.copy(source, folder / "no-tower")
    mx.save_safetensors(str(towerless / "model.safetensors"), language)
    vision.build_gemma4_unified(folder / "unified")
    weights = mx.load(str(models / "gemma4-vl" / "model.safetensors"))
    kept = {name: weight for name, weight in weights.items() if "audio_tower" not in name}
    assert any("embed_audio" in name for name in kept)
    stripped = checkpoints.copy(models / "gemma4-vl", folder / "no-audio-tower")
    mx.save_safetensors(str(stripped / "model.safetensors"), kept)
    with Server("--models-dir", folder) as server:
        server.folder = folder
        yield server


def inputs(server):
    return {
        name: model["architecture"]["input_modalities"] for name, model in server.models().items()
    }


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no-config", "describes no vision tower"),
        ("cross-attention", "its family"),
        ("no-processor", "no preprocessor_config.json"),
        ("no-tower", "weights hold no vision tower"),
    ],
)
def test_what_is_missing_fails_closed_with_no_load(incomplete, name, cause):
    assert (inputs(incomplete)[name], inputs(incomplete)["whole"]) == (["text"], VISION_INPUTS)
    with pytest.raises(openai.BadRequestError, match=cause):
        incomplete.chat(name, asking(picture(noise(0))))
    assert incomplete.states()[name] == "unloaded"


def test_props_lists_them_too(incomplete):
    props = incomplete.http.get("/props?model=whole").json()
    assert props["input_modalities"] == VISION_INPUTS
    assert props["modalities"] == {"vision": True, "video": True, "audio": False}


@pytest.mark.parametrize("name", ["no-tower", "odd-processor"])
def test_text_is_still_served(incomplete, name):
    assert incomplete.chat(name).choices
    assert inputs(incomplete)[name] == ["text"]
    with pytest.raises(openai.BadRequestError, match="takes no pictures"):
        incomplete.chat(name, asking(picture(noise(0))))


def test_a_family_that_needs_no_audio_tower_hears(incomplete):
    assert "audio" in inputs(incomplete)["unified"]
    messages = asking("Hear ", part("audio", recording(chirps(1.3))))
    bytes_only = {str(token): -100 for token in range(256, 266)}
    reply = incomplete.chat("unified", messages, logprobs=True, logit_bias=bytes_only)
    generated = [(entry.bytes[0], entry.logprob) for entry in reply.choices[0].logprobs.content]
    body = {"model": "unified", "messages": messages}
    text = incomplete.http.post("/apply-template", json=body).json()["prompt"]

    def error(samples):
        tokens, heard = [token for token, _ in generated], [samples.astype("float32") / 32768]
        _, expected = vision.logprobs(incomplete.folder / "unified", text, tokens, sounds=heard)
        return reference.difference(expected, [[pair] for pair in generated])

    assert error(chirps(1.3)) < reference.TOLERANCE < error(chirps(1.3, seed=1)) / 10


def test_one_that_was_stripped_of_its_audio_tower_does_not(incomplete):
    assert inputs(incomplete)["no-audio-tower"] == VISION_INPUTS
    with pytest.raises(openai.BadRequestError, match="hold no audio tower"):
        incomplete.chat("no-audio-tower", asking(part("audio", recording(chirps(1)))))
