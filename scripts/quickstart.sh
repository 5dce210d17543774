#!/usr/bin/env bash
# Sets everything up, then fine-tunes on the sample data and evaluates the adapter. Arguments go to `train`.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh
.venv/bin/mlx-dataprep train -c recipes/quickstart.yaml "$@"
if [ $# -eq 0 ]; then  # arguments can put the adapter elsewhere, or train none
  exec .venv/bin/mlx-dataprep eval adapters/quickstart --max-tokens 16
fi
