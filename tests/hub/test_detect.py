"""A model lists pictures only if it can really take them."""

import mlx.core as mx
import openai
import pytest

from tests.support import checkpoints
from tests.support.media import asking, noise, picture
from tests.support.server import Server

SEEING = ["text", "image", "video"]


@pytest.fixture(scope="module")
def maimed(models, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("maimed"), models / "gemma3-vl"
    checkpoints.copy(source, folder / "whole")
    checkpoints.copy(source, folder / "no-config", vision_config=None)
    checkpoints.copy(source, folder / "cross-attention", model_type="mllama")
    (checkpoints.copy(source, folder / "no-processor") / "preprocessor_config.json").unlink()
    odd = checkpoints.copy(source, folder / "odd-processor") / "preprocessor_config.json"
    checkpoints.write_json(odd, size="large")
    weights = mx.load(str(source / "model.safetensors"))
    language = {name: each for name, each in weights.items() if name.startswith("language_model")}
    towerless = checkpoints.copy(source, folder / "no-tower")
    mx.save_safetensors(str(towerless / "model.safetensors"), language)
    with Server("--models-dir", folder) as server:
        yield server


def inputs(server):
    return {
        name: each["architecture"]["input_modalities"] for name, each in server.models().items()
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
def test_what_is_missing_fails_closed_with_no_load(maimed, name, cause):
    assert (inputs(maimed)[name], inputs(maimed)["whole"]) == (["text"], SEEING)
    with pytest.raises(openai.BadRequestError, match=cause):
        maimed.chat(name, asking(picture(noise(0))))
    assert maimed.states()[name] == "unloaded"


def test_props_lists_them_too(maimed):
    props = maimed.http.get("/props?model=whole").json()
    assert props["input_modalities"] == SEEING
    assert props["modalities"] == {"vision": True, "video": True, "audio": False}


@pytest.mark.parametrize("name", ["no-tower", "odd-processor"])
def test_text_is_still_served(maimed, name):
    assert maimed.chat(name).choices
    assert inputs(maimed)[name] == ["text"]
    with pytest.raises(openai.BadRequestError, match="takes no pictures"):
        maimed.chat(name, asking(picture(noise(0))))
