#!/usr/bin/env bash
# Pin the newest versions that pyproject.toml allows. CI installs exactly these.
set -euo pipefail
cd "$(dirname "$0")/.."
uv export --quiet --upgrade --no-hashes --no-header --no-annotate --no-emit-project >constraints.txt
