"""The engine against mlx-vlm's own loop, with pictures and clips."""

import functools
import re

import mlx.core as mx
import numpy as np
import pytest
from mlx_vlm.utils import VideoMetadata

from mlxserve.chat.prompt.builder import PromptBuilder
from mlxserve.engine import limits
from mlxserve.engine.kv_cache.layout import BlockLayout
from mlxserve.engine.prefill_budget import PrefillBudget
from mlxserve.media.pixels import Pixels
from mlxserve.models.arrays import primitives
from mlxserve.models.checkpoint import inspect
from mlxserve.models.processor import Processor
from mlxserve.models.vision import VisionModel
from mlxserve.protocol.parts import Clip, Picture
from mlxserve.protocol.request import ChatPrompt, Message
from mlxserve.settings.declared import Settings
from tests.support import adapters, checkpoints, drafters, reference, vision
from tests.support.engine import Rig, count_passes, reply
from tests.support.media import noise
from tests.support.reference import TOLERANCE

every_family = pytest.mark.parametrize("family", vision.FAMILIES)
qwens = pytest.mark.parametrize("family", [name for name in vision.FAMILIES if "qwen" in name])

OPENING = "Here are some things that I would like you to look at: "
WIDE, TALL = noise(0, 96, 48), noise(1, 48, 64)


class Film:
    def __init__(self, seed, count, size, start=0.0, gap=0.5):
        self.frames = [noise(seed + n, *size) for n in range(count)]
        self.times = [start + n * gap for n in range(count)]
        numbers = [round(time * 10) for time in self.times]
        metadata = VideoMetadata(round(count * gap * 10), 10, numbers)
        self.for_mlx_vlm = np.array(self.frames).transpose(0, 3, 1, 2), metadata


@functools.cache
def builder(folder):
    return PromptBuilder(inspect(folder, False), Settings())


class VisionRig(Rig):
    def __init__(self, folder, feature_bytes=2**24, **options):
        self.builder = builder(folder)
        processor = self.builder.processor
        self.model = VisionModel(inspect(folder, False), True, False, processor, feature_bytes)
        super().__init__(folder, model=self.model, **options)
        self._asked = {}
        # By adapter, mlx-vlm's model with it.
        self.adapted = {}

    def ask(self, *parts, max_tokens=6, adapter=None):
        pixels = {}

        def picture(image):
            made = Pixels.of(image)
            pixels[made.digest] = made.rgb
            return Picture("", made.width, made.height, made.digest, low_detail=False)

        def neutral(part):
            if isinstance(part, Film):
                return Clip("", list(map(picture, part.frames)), part.times, 99, native=True)
            return part if isinstance(part, str) else picture(part)

        prompt = ChatPrompt([Message("user", list(map(neutral, parts)))])
        made = self.builder.prepare(prompt, pixels)
        sequence = self.add(
            made.tokens, max_tokens, boundaries=made.boundaries, media=made.media, adapter=adapter
        )
        self._asked[sequence] = self.builder.render(prompt)[0], parts
        return sequence

    def answer(self, *parts):
        sequence = self.ask(*parts)
        self.drain()
        return sequence

    def error(self, *sequences):
        return max(map(self._error, sequences))

    def _error(self, sequence):
        text, parts = self._asked[sequence]
        images = [part for part in parts if not isinstance(part, str | Film)]
        clips = [part.for_mlx_vlm for part in parts if isinstance(part, Film)]
        model = self.adapted.get(sequence.adapter)
        prompt, expected = vision.logprobs(
            self.folder, text, reply(sequence), images, clips, model=model
        )
        assert sequence.tokens[: sequence.prompt_length] == prompt
        return reference.difference(expected, self.scored(sequence))


@pytest.fixture
def calls(monkeypatch):
    """Counts what a picture costs: runs of the processor, and of the vision tower."""
    counts = {"processed": 0, "encoded": 0}
    process, encode = Processor._process, VisionModel._build_features

    def processing(*arguments):
        counts["processed"] += 1
        return process(*arguments)

    def encoding(*arguments):
        counts["encoded"] += 1
        return encode(*arguments)

    monkeypatch.setattr(Processor, "_process", processing)
    monkeypatch.setattr(VisionModel, "_build_features", encoding)
    return counts


def mixed_batch(rig):
    text = rig.ask("No pictures here.", max_tokens=30)
    rig.step_until(text, 2)
    two = rig.ask(OPENING, WIDE, " and ", TALL, "Compare them.", max_tokens=12)
    one = rig.ask(TALL, "What is it?", max_tokens=20)
    rig.step_until(two, 3)
    assert rig.engine._sequences_in_flight() == {text, two, one}
    rig.drain()
    return text, two, one


@every_family
@pytest.mark.parametrize("chunk", [5, 1000])
def test_pictures_in_a_batch_with_text_wherever_prefill_is_cut(models, family, chunk, monkeypatch):
    monkeypatch.setattr(PrefillBudget, "chunk_size", lambda self, seconds: chunk)
    rig = VisionRig(models / family)
    if chunk == 1000:
        assert rig.error(*mixed_batch(rig)) < TOLERANCE
    assert rig.error(rig.answer("Cut: ", WIDE, TALL, WIDE, "Which?")) < TOLERANCE


@qwens
@pytest.mark.parametrize("chunk", [7, 1000])
def test_two_clips_of_different_sizes_in_one_batch(models, family, chunk, monkeypatch):
    monkeypatch.setattr(PrefillBudget, "chunk_size", lambda self, seconds: chunk)
    rig = VisionRig(models / family)
    long, short = Film(10, 5, (64, 48), start=60, gap=2.5), Film(20, 2, (32, 80))
    asked = [(long, "What?"), (short, "When?"), (OPENING, short, " then ", long, "Which?")]
    sequences = [rig.ask(*parts, max_tokens=400) for parts in asked]
    while not all(sequence.num_generated for sequence in sequences):
        rig.step()
    rig.step(8)
    assert rig.engine._sequences_in_flight() == set(sequences)
    for sequence in sequences:
        sequence.finished = True
    rig.drain()
    assert rig.error(*sequences) < TOLERANCE


@every_family
def test_a_new_question_on_seen_pictures_computes_only_its_own_words(models, family, calls):
    rig = VisionRig(models / family)
    first = rig.answer(OPENING, WIDE, TALL, "What do these two have in common, if anything?")
    calls.update(processed=0, encoded=0)
    second = rig.answer(OPENING, WIDE, TALL, "Name the colours.")
    assert calls == {"processed": 0, "encoded": 0}
    assert second.num_cached >= first.media[-1].end
    moved = rig.answer(TALL, WIDE, "And the other way round?")
    assert calls == {"processed": 0, "encoded": 0}
    assert rig.error(second, moved) < TOLERANCE


@every_family
def test_another_picture_misses_and_the_text_before_it_still_hits(models, family):
    rig = VisionRig(models / family)
    question = "What colour is this picture, would you say?"
    first = rig.answer(OPENING, WIDE, question)
    second = rig.answer(OPENING, noise(7, *WIDE.size), question)
    assert first.tokens[: first.prompt_length] == second.tokens[: second.prompt_length]
    assert second.num_cached == second.media[0].start
    assert rig.error(second) < TOLERANCE


@every_family
def test_with_no_room_for_features_or_shapes(models, family, calls):
    rig = VisionRig(models / family, feature_bytes=0)
    rig.answer(WIDE, "What is it?")
    rig.builder.processor._layouts.clear()
    repeated = rig.answer(WIDE, "What is it?")
    assert repeated.num_cached == repeated.prompt_length - 1
    calls.update(encoded=0)
    moved = rig.answer(OPENING, WIDE, "What is it?")
    assert calls["encoded"] == 1
    assert rig.error(repeated, moved) < TOLERANCE


@every_family
def test_launching_a_step_never_waits_for_the_device(models, family, monkeypatch):
    rig = VisionRig(models / family)
    sequences = [rig.ask(*parts, max_tokens=99) for parts in ([WIDE, "What?"], ["Hello"])]
    for sequence in sequences:
        rig.step_until(sequence, 3)
    for name in ("item", "tolist", "__bool__", "__int__"):
        monkeypatch.setattr(mx.array, name, lambda _: pytest.fail("an array was read back"))
    executor, scheduled = rig.engine._executor, rig.engine.scheduler.schedule(0, sequences)
    (plan,) = executor.plan_passes(scheduled)
    assert len(executor.launch(executor.build(plan, scheduled, False)).draws.rows) == 2


@every_family
@pytest.mark.parametrize("widths", [(), (3, 1)], ids=["plain", "drafts"])
def test_unequal_rows_with_pictures_share_one_pass(models, family, widths, monkeypatch):
    monkeypatch.setattr(limits, "GROUP_SLACK", 0)
    rig = VisionRig(models / family, widths=widths)
    asked = [["Hi"], ["Hello"], [OPENING * 3, WIDE, "What?"]]
    sequences = [rig.ask(*parts, max_tokens=40) for parts in asked]
    rig.step_until(sequences[-1], 2)
    passes = count_passes(rig.model, monkeypatch)
    rig.step(4)
    assert set(map(len, passes)) == {3}
    assert [len(batch.groups) for batch in rig.batches()] == [2]
    rig.drain()
    assert rig.error(*sequences) < TOLERANCE


@every_family
def test_pictures_are_prefilled_in_a_streams_pass(models, family, monkeypatch):
    monkeypatch.setattr(PrefillBudget, "chunk_size", lambda self, seconds: 1000)
    rig = VisionRig(models / family, widths=[3])
    # Their features are then cached, so both prompts are ready in the same step.
    rig.answer("Two: ", WIDE, TALL)
    stream = rig.ask("Hello", max_tokens=30)
    rig.step_until(stream, 2)
    passes = count_passes(rig.model, monkeypatch)
    asked = [rig.ask(WIDE, "What?"), rig.ask("And this? ", TALL, "Well?")]
    for sequence in asked:
        sequence.reads_cache = False
    rig.engine.scheduler._leader_of = lambda sequence: None
    rig.drain()
    if not rig.traits.borrows_cache:
        assert passes[0][1:] == [sequence.prompt_length for sequence in asked]
    assert rig.error(stream, *asked) < TOLERANCE


@every_family
def test_the_engine_goes_on_between_the_layers_of_the_tower(models, family, monkeypatch):
    monkeypatch.setattr(PrefillBudget, "shared_seconds", lambda self, shares_pass: 0)
    rig = VisionRig(models / family)
    stream = rig.ask("Hello", max_tokens=200)
    rig.step_until(stream, 5)
    cancelled = rig.ask(noise(81), "What?")
    while cancelled.media[0].inputs.features is None:
        rig.step()
    # Most of the tower is still a lazy graph.
    assert primitives(cancelled.media[0].inputs.features.embeddings)["Softmax"]
    cancelled.finished = True
    rig.step(2)
    assert rig.engine.scheduler.running == [stream]

    asked = rig.ask(noise(82), "What?")
    while asked.media[0].inputs.features is None:
        rig.step()
    generated = stream.num_generated
    while asked.media[0].inputs.features.stages:
        rig.step()
    assert stream.num_generated > generated
    rig.step_until(asked, 6)
    stream.finished = True
    rig.drain()
    assert rig.error(stream, asked) < TOLERANCE


@every_family
def test_drafts_in_a_batch_with_pictures(models, family):
    rig = VisionRig(models / family, widths=[3, 1, 4])
    sequences = [rig.ask(*parts, max_tokens=9) for parts in ([WIDE, "What?"], ["Hello"])]
    rig.drain()
    assert rig.traits.draft_widths and rig.error(*sequences) < TOLERANCE


@pytest.mark.parametrize("name", ["mtp", "dflash"])
def test_a_drafter_follows_pictures(models, name, tmp_path):
    files = drafters.build(tmp_path, name)[1]
    rig = VisionRig(models / "qwen3.5-vl", widths=[3, 1, 4], draft=files)
    sequences = [rig.ask(*parts, max_tokens=12) for parts in ([WIDE, "What?"], ["Hello"])]
    rig.drain()
    assert all(row.drafted for row in sequences) and rig.error(*sequences) < TOLERANCE


@every_family
def test_a_sequence_with_pictures_is_preempted_and_computed_again(models, family):
    rig = VisionRig(models / family, feature_bytes=0)
    sequence = rig.ask(WIDE, "What?", max_tokens=9)
    rig.step_until(sequence, 4)
    rig.engine.set_cache_budget(0)
    rig.step(3)
    assert (sequence.num_computed, rig.engine.prefixes.bytes) == (0, 0)
    rig.engine.set_cache_budget(2**30)
    rig.drain()
    assert sequence.num_generated == 9 and rig.error(sequence) < TOLERANCE


def test_low_detail_reaches_a_processor_that_would_enlarge_the_picture(models, tmp_path):
    folder = checkpoints.copy(models / "gemma4-vl", tmp_path / "model")
    checkpoints.write_json(folder / "processor_config.json", image_processor={"patch_size": 8})
    pictures = [Picture("", 64, 64, b"", low_detail) for low_detail in (False, True)]
    shapes = [builder(folder).processor.describe(p, {b"": bytes(3 * 64**2)})[0] for p in pictures]
    assert [shape.length for shape in shapes] == [256, 64]


def test_processed_pixels_are_let_go_once_prefill_has_passed_them(models):
    rig = VisionRig(models / "qwen3-vl")
    sequence = rig.ask(noise(71), noise(72), "Well?", max_tokens=50)
    assert all(item.inputs.processed for item in sequence.media)
    rig.step_until(sequence, 1)
    assert not any(item.inputs.processed or item.inputs.features for item in sequence.media)


class TestTheComparisonCanFail:
    @qwens
    def test_positions_that_ignore_the_picture(self, models, family, monkeypatch):
        positions = VisionModel._positions

        def unshifted(self, row):
            return positions(self, row._replace(media=[]) if row.num_tokens == 1 else row)

        monkeypatch.setattr(VisionModel, "_positions", unshifted)
        rig = VisionRig(models / family)
        assert rig.error(rig.answer(WIDE, "What is it?")) > 10 * TOLERANCE

    @pytest.mark.parametrize("family", ["gemma3-vl", "gemma4-vl"])
    def test_causal_attention_inside_a_picture(self, models, family, monkeypatch):
        monkeypatch.setattr(
            BlockLayout, "_bidirectional", property(lambda _: (), lambda *_: None), raising=False
        )
        rig = VisionRig(models / family)
        assert rig.error(rig.answer(WIDE, "What is it?")) > 10 * TOLERANCE


def test_small_pictures_share_a_pass_of_the_tower_and_equal_ones_are_encoded_once(models, calls):
    pictures = [noise(seed) for seed in (0, 1, 0, 2, 3, 1, 4)]
    rig = VisionRig(models / "gemma3-vl", feature_bytes=0)
    assert rig.error(rig.answer(*pictures, "Which?")) < TOLERANCE
    assert calls["encoded"] == 5

    rig = VisionRig(models / "gemma3-vl", feature_bytes=0)
    size = rig.model.module.config.vision_config.image_size
    rig.model.shared_pass_pixels = 4 * size**2
    assert rig.error(rig.answer(*pictures, "Which?")) < TOLERANCE
    assert calls["encoded"] == 5 + 2


def test_qwen_is_told_each_scenes_own_time(models):
    made = Pixels.of(WIDE)
    frame = Picture("", made.width, made.height, made.digest, low_detail=True)
    times = [0.0, 61.5, 65.5]
    scenes = Clip("", [frame] * 3, times, 99, native=True, scene_times=times, num_scenes=3)
    prompt_builder = builder(models / "qwen3-vl")
    prompt = ChatPrompt([Message("user", [scenes, "When?"])])
    tokens = prompt_builder.prepare(prompt, {made.digest: made.rgb}).tokens
    text = prompt_builder.tokenizer.decode(tokens)
    assert re.findall(r"<([\d.]+) seconds>", text) == ["0.0", "61.5", "65.5"]


@pytest.mark.parametrize(
    ("family", "tower_layer"),
    [
        ("qwen3.5-vl", "vision_tower.blocks.0.attn.qkv"),
        ("gemma3-vl", "vision_tower.vision_model.encoder.layers.0.self_attn.v_proj"),
    ],
)
def test_rows_with_adapters_answer_as_mlx_vlm_does(models, family, tower_layer, tmp_path, calls):
    rig = VisionRig(models / family)
    kinds = [{"legacy": True}, {"use_dora": True}, {"linear_layers": [tower_layer, "o_proj"]}]
    for seed, options in enumerate(kinds):
        model = adapters.write_mlx_vlm(rig.folder, tmp_path / str(seed), seed, **options)
        rig.adapted[adapters.handle(tmp_path / str(seed))] = model

    def in_transformers(layer):
        layer = layer.replace("language_model.model", "language_model")
        layer = layer.replace("vision_tower.vision_model", "vision_tower")
        return "model." + layer.replace("vision_tower.blocks", "visual.blocks")

    peft = adapters.as_peft(tmp_path / "2", tmp_path / "peft", in_transformers)
    rig.adapted[adapters.handle(peft)] = model
    sequences = [rig.ask(WIDE, "What is it?", max_tokens=12)]
    rig.step_until(sequences[0], 1)
    sequences += [rig.ask(WIDE, "What is it?", adapter=each) for each in rig.adapted]
    rig.drain()
    assert rig.error(*sequences) < TOLERANCE
    assert len({rig.scored(sequence)[0][1] for sequence in sequences[:4]}) == 4
    # Only the two adapters that change the tower have the picture encoded again.
    assert calls["encoded"] == 3
