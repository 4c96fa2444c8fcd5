#!/usr/bin/env bash
# Write the Python stubs of the OpenEngine contract beside its .proto, or under the folder given.
set -euo pipefail
cd "$(dirname "$0")/.."
uv run python -m grpc_tools.protoc -I . --python_out="${1:-.}" --pyi_out="${1:-.}" \
    mlxserve/api/dialects/openengine/openengine.proto
