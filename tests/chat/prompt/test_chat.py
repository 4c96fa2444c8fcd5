"""Every kind of template gets the parts in their order, with one marker a picture."""

import pytest

from mlxserve.chat.prompt.builder import PromptBuilder
from mlxserve.chat.prompt.clips import expand_media, lead_sentence
from mlxserve.models.checkpoint import inspect
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.parts import Clip, Picture
from mlxserve.protocol.request import ChatPrompt, Message
from mlxserve.settings.declared import Settings
from tests.support import checkpoints, vision
from tests.support.vision import QWEN_IMAGE, QWEN_VIDEO

PICTURE = Picture("", 32, 32, b"digest", low_detail=False)
PIXELS = {b"digest": bytes(3 * 32 * 32)}


def video(native):
    return Clip("", [PICTURE] * 2, [61.0, 63.5], 3700, native)


def template_with(body):
    return checkpoints.TEMPLATE.replace("{{ message.content }}", body)


IMAGES = "{% for item in message.content if item.type == 'image' %}" + QWEN_IMAGE + "{% endfor %}"
TEXTS = "{% for item in message.content if item.type == 'text' %}{{ item.text }}{% endfor %}"
TEMPLATES = {
    "image items": vision.template(image=QWEN_IMAGE),
    "no items": checkpoints.TEMPLATE,
    "only strings, and raises otherwise": template_with("{{ '' + message.content }}"),
    "video items but no image items": vision.template(video=QWEN_VIDEO),
    "audio items but no image items": vision.template(audio="<audio>"),
    "only lists, with pictures moved to the front": template_with(IMAGES + TEXTS),
}


def builder(models, tmp_path, template, family="qwen3-vl"):
    folder = checkpoints.copy(models / family, tmp_path / "model")
    checkpoints.write_json(folder / "chat_template.json", chat_template=template)
    return PromptBuilder(inspect(folder, False), Settings())


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_the_same_whatever_the_template_takes(models, tmp_path, name):
    parts = ["Look: ", PICTURE, video(native=False), video(native=True), "What ", "moves?"]
    prompt = ChatPrompt([Message("system", ["Be brief"]), Message("user", parts)])
    prompt_builder = builder(models, tmp_path, TEMPLATES[name])
    assert prompt_builder.render(prompt)[0] == (
        f"<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nLook: {QWEN_IMAGE}\n"
        f"Here are 2 frames of a video, taken at 61.0, 63.5 seconds.\n{QWEN_IMAGE * 2}"
        f"{QWEN_VIDEO}What moves?<|im_end|>\n<|im_start|>assistant\n"
    )
    prepared = prompt_builder.prepare(prompt, PIXELS)
    assert len(prepared.media) == 4
    assert "<62.2 seconds>" in prompt_builder.tokenizer.decode(prepared.tokens)


def test_gemmas_marker_is_found_without_its_template(models, tmp_path):
    prompt_builder = builder(models, tmp_path, checkpoints.TEMPLATE, "gemma3-vl")
    assert (
        "user\na<boi>b<"
        in prompt_builder.render(ChatPrompt([Message("user", ["a", PICTURE, "b"])]))[0]
    )


def test_a_native_clip_gets_the_sentence_if_its_processor_writes_no_times(models, tmp_path):
    prompt_builder = builder(models, tmp_path, checkpoints.TEMPLATE, "qwen2.5-vl")
    text, _ = prompt_builder.render(ChatPrompt([Message("user", [video(native=True)])]))
    assert f"taken at 61.0, 63.5 seconds.\n{QWEN_VIDEO}" in text


def test_a_picture_that_the_template_leaves_out_is_an_error(models, tmp_path):
    items = vision.template(image="{% if message.role == 'user' %}" + QWEN_IMAGE + "{% endif %}")
    with pytest.raises(ServeError, match="takes none in that role"):
        builder(models, tmp_path, items).prepare(ChatPrompt([Message("system", [PICTURE])]), PIXELS)


def test_smolvlm_gets_its_own_format():
    parts = expand_media([video(native=True)], smolvlm=True, writes_timestamps=False)
    assert "two frames from a 1:01:40" in parts[0]
    assert [part[-6:] for part in parts[1:-1:2]] == ["01:01:", "01:03:"]
    assert parts[2::2] == [PICTURE] * 2


@pytest.mark.parametrize(
    ("count", "words"), [(16, "sixteen"), (40, "forty"), (256, "two hundred and fifty-six")]
)
def test_smolvlm_counts_in_words(count, words):
    many = Clip("", [PICTURE] * count, [0] * count, 1, native=True)
    assert f" {words} frames" in expand_media([many], smolvlm=True, writes_timestamps=False)[0]


def test_times_get_the_digits_that_tell_them_apart():
    assert lead_sentence([2]) == "Here is 1 frame of a video, taken at 2.0 seconds."
    assert "at 0.000, 0.033 seconds" in lead_sentence([0, 1 / 30])
