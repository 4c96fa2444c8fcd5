"""Builds tiny text-to-speech checkpoints with random weights, and runs the library on them."""

import importlib
import json

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_audio.tts.utils import load_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

POCKET = {
    "flow_lm": {
        "flow": {"dim": 32, "depth": 1},
        "transformer": {
            "d_model": 32,
            "num_heads": 2,
            "num_layers": 2,
            "hidden_scale": 2,
            "max_period": 10_000,
        },
        "lookup_table": {"dim": 32, "n_bins": 256, "tokenizer": "", "tokenizer_path": "hf://none"},
    },
    "mimi": {
        "sample_rate": 24_000,
        "channels": 1,
        "frame_rate": 12.5,
        "encoder_enabled": False,
        "seanet": {
            "dimension": 16,
            "channels": 1,
            "n_filters": 2,
            "n_residual_layers": 1,
            "ratios": [6, 5, 4],
            "kernel_size": 7,
            "residual_kernel_size": 3,
            "last_kernel_size": 3,
            "dilation_base": 2,
            "pad_mode": "constant",
            "compress": 2,
        },
        "transformer": {
            "d_model": 16,
            "input_dimension": 16,
            "output_dimensions": [16],
            "num_heads": 2,
            "num_layers": 1,
            "layer_scale": 0.01,
            "context": 250,
            "dim_feedforward": 32,
        },
        "quantizer": {"dimension": 8, "output_dimension": 16},
    },
    # It never ends by itself, so it speaks for the library's limit: 2 s, and 1 s for each word.
    "eos_threshold": 1e9,
}
_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
QWEN3 = {
    "model_type": "qwen3_tts",
    "tts_model_type": "custom_voice",
    "tts_model_size": "1b7",
    "tts_pad_token_id": 1,
    "tts_bos_token_id": 2,
    "tts_eos_token_id": 3,
    "talker_config": _LAYERS
    | {
        "code_predictor_config": _LAYERS | {"num_code_groups": 4},
        "num_code_groups": 4,
        "text_hidden_size": 32,
        "text_vocab_size": 256,
        "rope_scaling": {"interleaved": True, "mrope_section": [4, 2, 2], "rope_type": "default"},
        "spk_id": {"vivian": 3000, "ryan": 3001},
    },
}
# Its loader guesses a convolution's layout from its shape, and needs 1 or over 64 channels to.
QWEN3_CODEC = _LAYERS | {
    "num_key_value_heads": 2,
    "latent_dim": 16,
    "codebook_dim": 144,
    "decoder_dim": 2,
    "upsampling_ratios": [8, 8],
    "upsample_rates": [30],
    "num_quantizers": 4,
}
SOPRANO = _LAYERS | {
    "model_type": "soprano",
    "vocab_size": 256,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1024,
    "rope_theta": 10_000,
    "tie_word_embeddings": False,
}
# Its vocoder's widths are fixed, so this one has 50 million parameters.
KOKORO = {
    "istftnet": {
        "upsample_kernel_sizes": [20, 12],
        "upsample_rates": [10, 6],
        "gen_istft_hop_size": 5,
        "gen_istft_n_fft": 20,
        "resblock_dilation_sizes": [[1, 3, 5]],
        "resblock_kernel_sizes": [3],
        "upsample_initial_channel": 512,
    },
    "plbert": {
        "hidden_size": 32,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "max_position_embeddings": 512,
        "num_hidden_layers": 1,
    },
    "vocab": {letter: index for index, letter in enumerate(" .abdefiklmnopstuvwzðæɔəɛɹʌθ", 1)},
    "dim_in": 64,
    "hidden_dim": 512,
    "max_conv_dim": 512,
    "style_dim": 128,
    "n_mels": 80,
    "dropout": 0.0,
    "max_dur": 4,
    "multispeaker": True,
    "n_layer": 1,
    "n_token": 32,
    "text_encoder_kernel_size": 5,
}


def build_pocket(folder):
    """Pocket TTS, with two voices of 10 s each, as the real one's are."""
    _build(folder, "pocket_tts", POCKET)
    for voice in ("alba", "marius"):
        prompt = {"audio_prompt": mx.random.normal((1, 125, 32))}
        _save(folder / f"embeddings/{voice}.safetensors", prompt)
    return folder


def build_qwen3(folder, frames=14, **config):
    """Qwen3-TTS, which speaks each sentence for about this many frames of 80 ms."""
    from mlx_audio.tts.models.qwen3_tts.config import Qwen3TTSTokenizerConfig
    from mlx_audio.tts.models.qwen3_tts.speech_tokenizer import Qwen3TTSSpeechTokenizer

    _build(folder, "qwen3_tts", QWEN3 | config)
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": frames}))
    codec = Qwen3TTSSpeechTokenizer(Qwen3TTSTokenizerConfig(decoder_config=QWEN3_CODEC))
    _save(folder / "speech_tokenizer/model.safetensors", _as_published(codec))
    content = json.dumps({"decoder_config": QWEN3_CODEC})
    (folder / "speech_tokenizer/config.json").write_text(content)
    return folder


def build_soprano(folder):
    """Soprano, which has one voice, does not stream, and speaks at 32 kHz."""
    _build(folder, "soprano", SOPRANO)
    return folder


def build_kokoro(folder):
    """Kokoro, with its own name for its weights, and no `model_type` or tokenizer."""
    _build(folder, "kokoro", KOKORO, "kokoro-v1_0.safetensors")
    for voice in ("af_heart", "am_onyx", "ef_dora"):
        _save(folder / f"voices/{voice}.safetensors", {"voice": mx.random.normal((510, 1, 256))})
    return folder


def reference(folder, text, seed, **arguments):
    """What the library's own `generate` says, as 16-bit samples."""
    family = "kokoro" if any(folder.glob("kokoro*")) else None
    model = load_model(folder, model_type=family, model_name_parts=[""])
    mx.random.seed(seed)
    audio = np.concatenate([result.audio for result in model.generate(text, **arguments)])
    return (audio.clip(-1, 1) * 32767).round().astype("<i2")


def _build(folder, family, config, weights="model.safetensors"):
    """Write a config, a tokenizer and random weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if family != "kokoro":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        bytewise = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
        bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        bytewise.decoder = decoders.ByteLevel()
        PreTrainedTokenizerFast(tokenizer_object=bytewise).save_pretrained(folder)
    library = importlib.import_module(f"mlx_audio.tts.models.{family}")
    mx.random.seed(0)
    model = library.Model(library.ModelConfig.from_dict(config | {"model_path": str(folder)}))
    if family == "pocket_tts":
        # As it is initialised, its codec is silent.
        model.mimi.apply(
            lambda w: mx.random.normal(w.shape) / w[0].size ** 0.5 if w.ndim > 1 else w
        )
    if family == "kokoro":
        # Its convolutions start as all ones, which overflows.
        for module in model.modules():
            if "weight_g" in module:
                module.weight_g *= 0.1
                module.weight_v = mx.random.normal(module.weight_v.shape)
    stored = _as_published(model) if family == "kokoro" else dict(tree_flatten(model.parameters()))
    _save(folder / weights, stored)


def _as_published(model):
    """A model's weights, with each convolution's axes in the order that its loader undoes."""
    weights, sanitize = {}, model.sanitize
    for name, weight in tree_flatten(model.parameters()):
        orders = [(0, 1, 2), (0, 2, 1), (2, 0, 1)] if weight.ndim == 3 else [range(weight.ndim)]
        stored = (weight.transpose(list(order)) for order in orders)
        weights[name] = next(w for w in stored if sanitize({name: w})[name].shape == weight.shape)
    return weights


def _save(file, weights):
    file.parent.mkdir(exist_ok=True)
    mx.save_safetensors(str(file), weights, {"format": "mlx"})
