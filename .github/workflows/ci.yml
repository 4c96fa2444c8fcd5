name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    strategy:
      fail-fast: false
      matrix:
        # macos-15 is Apple Silicon.
        os: [macos-15, ubuntu-24.04]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade tests run the last release from the history.
          fetch-depth: 0
      - uses: astral-sh/setup-uv@v6
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('tests/conftest.py') }}
      - run: .ci/run
      - name: Verify the engine on real weights
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: |
          status=0
          verify() { .venv/bin/mlxserve verify "$@" || status=1; }
          text=HuggingFaceTB/SmolLM2-135M-Instruct
          verify -m "$text"
          MLX_ENABLE_TF32=0 verify -m "$text" --dtype float32
          folder=$(.venv/bin/mlxserve show "$text" --json | jq -r .path)
          .venv/bin/mlx_lm.convert --hf-path "$folder" --mlx-path "$RUNNER_TEMP/SmolLM2-4bit" \
            --quantize --q-bits 4
          verify -m "$RUNNER_TEMP/SmolLM2-4bit" --kv-bits 8
          verify -m HuggingFaceTB/SmolVLM2-256M-Video-Instruct
          exit "$status"
      - name: Tune a model, and verify it as tuned
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        shell: bash
        run: |
          model="$RUNNER_TEMP/SmolLM2-4bit"
          .venv/bin/mlxserve tune -m "$model" | tee "$RUNNER_TEMP/tuning.txt"
          { echo '```'; cat "$RUNNER_TEMP/tuning.txt"; echo '```'; } >> "$GITHUB_STEP_SUMMARY"
          .venv/bin/mlxserve verify -m "$model"
