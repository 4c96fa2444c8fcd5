"""Times mlx-audio's own `generate`, for `mlxserve bench --workloads speak-library`.

`python -m mlxserve.worker.jobs.library_speech FOLDER TEXT SENTENCES` prints the seconds that a
second of sound takes, with the BLAS and the precision that a worker would use.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

from mlxserve.hub.checkpoint.files import read_json
from mlxserve.hub.checkpoint.voices import DEFAULT_VOICE, read_voices, tts_family
from mlxserve.worker.device import load_fast_blas


def main(folder: Path, text: str, num_sentences: int) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    load_fast_blas()
    import mlx.core as mx
    from mlx_audio.tts.utils import load_model

    family = tts_family(read_json(folder / "config.json"))
    model = load_model(folder, model_type=family, model_name_parts=[""])
    if mx.default_device() == mx.cpu:
        # Qwen3-TTS's codec is compiled, which hides it from a cast. It is stored in float32.
        getattr(model, "talker", model).set_dtype(mx.float32)
    options: dict[str, Any] = {}
    voice = read_voices(folder).default
    if voice != DEFAULT_VOICE:
        options["voice"] = voice
    if family == "qwen3_tts":
        # One with random weights speaks until its limit, which the server applies to each sentence.
        limit = (model.generate_config or {}).get("max_new_tokens", 2048)
        options["max_tokens"] = num_sentences * limit

    def seconds_per_second() -> float:
        mx.random.seed(0)
        began, num_samples = time.perf_counter(), 0
        for result in model.generate(text, **options):
            mx.eval(result.audio)
            num_samples += result.audio.size
        return float((time.perf_counter() - began) * model.sample_rate / num_samples)

    # The first run warms it up.
    seconds_per_second()
    print(seconds_per_second())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
