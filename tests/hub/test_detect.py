"""A model lists image input only if it can really take images."""

import mlx.core as mx
import openai
import pytest

from tests.support import checkpoints
from tests.support.media import asking, noise, picture
from tests.support.server import Server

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
    with Server("--models-dir", folder) as server:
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
