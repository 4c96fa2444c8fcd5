"""Tiny diarization checkpoints, with random weights."""

import importlib

import mlx.core as mx
from mlx.utils import tree_flatten

from tests.support.checkpoints import write_json

_MODULES = {"fc_d_model": 16, "tf_d_model": 16}
# Chunks of 2 s, and caches that fill within 10 s.
_CACHES = {"chunk_len": 25, "spkcache_update_period": 25, "spkcache_len": 32, "fifo_len": 25}
_OFFLINE_SORTFORMER = {
    "model_type": "sortformer",
    "fc_encoder_config": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "intermediate_size": 16,
        "num_mel_bins": 16,
        "subsampling_conv_channels": 4,
    },
    "tf_encoder_config": {
        "d_model": 16,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 16,
    },
    "modules_config": _MODULES,
    "processor_config": {"feature_size": 16},
}
CONFIGS = {
    "offline-sortformer": _OFFLINE_SORTFORMER,
    "sortformer": _OFFLINE_SORTFORMER | {"modules_config": _MODULES | _CACHES | {"use_aosc": True}},
    "nemotron": {
        "model_type": "nemotron_diarization",
        "encoder_config": {"feat_in": 16, "d_model": 16, "n_layers": 1, "n_heads": 2},
        "modules_config": _MODULES | _CACHES | {"chunk_right_context": 4},
        "processor_config": {"feature_size": 16},
    },
}


def build(folder, kind="sortformer"):
    config = CONFIGS[kind]
    mx.random.seed(0)
    library = importlib.import_module(f"mlx_audio.vad.models.{config['model_type']}")
    model = library.Model(library.ModelConfig.from_dict(config))
    weights = dict(tree_flatten(model.parameters()))
    for name, weight in weights.items():
        # So that who speaks depends on the audio.
        if name.startswith("sortformer_modules") and name.endswith("bias"):
            weights[name] = mx.zeros_like(weight)
        # And the second speaker talks whenever the last does not.
        if name.endswith("single_hidden_to_spks.weight"):
            weight[1] = -weight[-1]
    folder.mkdir()
    write_json(folder / "config.json", **config)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder
