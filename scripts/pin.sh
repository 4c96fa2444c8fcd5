#!/usr/bin/env bash
# Pin the newest versions that pyproject.toml allows, in constraints.txt. CI installs exactly these.
# To move one pin, edit constraints.txt and run scripts/copy_pins.py instead.
set -euo pipefail
cd "$(dirname "$0")/.."

copy_pins() { uv run --no-project scripts/copy_pins.py "$@"; }
# pyproject.toml's copy of the old pins would hold every version where it is.
copy_pins /dev/null
trap copy_pins EXIT
pins=$(uv export --quiet --upgrade --no-hashes --no-header --no-annotate --no-emit-project)
echo "$pins" >constraints.txt
