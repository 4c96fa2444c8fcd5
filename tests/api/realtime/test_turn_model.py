"""`semantic_vad` with a tiny turn model, held against mlx-audio's own verdict."""

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_audio.vad.models.smart_turn import Model, ModelConfig

from tests.support.checkpoints import write_json
from tests.support.server import Server
from tests.support.speech import RATE, connect, spoken

ENCODER = {"d_model": 8, "encoder_attention_heads": 1, "encoder_layers": 1, "encoder_ffn_dim": 16}
CONFIG = {"model_type": "smart_turn", "encoder_config": ENCODER}


def build(folder, bias):
    """Write a model whose last bias decides every verdict, and return it."""
    mx.random.seed(0)
    model = Model(ModelConfig.from_dict(CONFIG))
    model.classifier_6.bias = mx.array([bias])
    weights = dict(tree_flatten(model.parameters()))
    for name in ("encoder.conv1.weight", "encoder.conv2.weight"):
        # As they are published, in PyTorch's order.
        weights[name] = weights[name].transpose(0, 2, 1)
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", **CONFIG)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return model


def test_a_turn_model_decides_how_long_a_pause_may_be(models, tmp_path):
    (tmp_path / "ears").symlink_to(models / "parakeet")
    speech = spoken("Hello there")
    last_sound_ms = 1000 * np.flatnonzero(np.abs(speech) > 100)[-1] / RATE
    with Server("--models-dir", tmp_path) as server:
        for bias, wait_ms in ((9.0, 400), (-9.0, 2000)):
            verdict = build(tmp_path / "judge", bias).predict_endpoint(speech / 32768)
            assert verdict.prediction == (wait_ms == 400)
            with connect(server, "ears") as socket:
                socket.update(turn_detection={"type": "semantic_vad"})
                socket.append(np.concatenate([speech, np.zeros(3 * RATE, "<i2")]))
                silence_ms = socket.until("speech_stopped")["audio_end_ms"] - last_sound_ms
                assert wait_ms - 100 < silence_ms < wait_ms + 300
            assert server.models()["judge"]["task"] == "turn"
            assert "judge" in server.http.get("/health?probe=1").json()["probed"]
            assert server.http.post("/models/unload", json={"model": "judge"}).is_success
        assert "failed" not in server.log
