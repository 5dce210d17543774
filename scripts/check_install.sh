#!/usr/bin/env bash
# What the tests cannot show from inside the checkout: that the committed project installs and works elsewhere.
# Needs uv on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
project=$PWD
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT

echo "== Every dependency has a wheel for macOS arm64"
for python in 3.11 3.12 3.13 3.14; do
  MACOSX_DEPLOYMENT_TARGET=14.0 uv pip compile --quiet pyproject.toml --extra all --constraints constraints.txt \
    --only-binary :all: --python-platform aarch64-apple-darwin --python-version "$python" >/dev/null
done

uv build --quiet --wheel --out-dir "$work"
uv venv --quiet --python '>=3.11,<3.15' "$work/venv"
export VIRTUAL_ENV="$work/venv" PATH="$work/venv/bin:$PATH"
for source in "$work"/*.whl "git+file://$project"; do
  echo "== The main job runs from $source"
  uv pip install --quiet --reinstall-package mlx-dataprep "$source"
  cd "$(mktemp -d "$work/run.XXXXXX")"
  PYTHONPATH="$project/tests" python -c 'import pathlib, support; support.build_model(pathlib.Path("tiny"))'
  mlx-dataprep init
  mlx-dataprep train -c recipe.yaml --model tiny
  test -s adapters/adapters.safetensors
done

cd "$project"
echo "== The lowest declared versions work"
# Every direct dependency goes to its floor together, as far as their own requirements allow.
uv pip compile --quiet pyproject.toml --extra all --resolution lowest-direct --only-binary :all: \
  --python "$work/venv" >"$work/lowest.txt"
uv pip install --quiet --editable '.[all]' --group dev --constraints "$work/lowest.txt"
uv pip list 2>/dev/null | grep -i -E '^(mlx|transformers|huggingface|typer|numpy)'
pytest --quiet --numprocesses auto --dist worksteal -m 'not slow'
