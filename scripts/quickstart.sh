#!/usr/bin/env bash
# Sets everything up, then checks, freezes and fine-tunes on the sample data. Arguments go to `train`.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh
exec .venv/bin/mlx-dataprep train -c recipes/quickstart.yaml "$@"
