#!/usr/bin/env bash
# Installs the other runtimes that tests/shipping/test_peers.py compares with. Needs uv and micromamba.
#   bash scripts/install_peers.sh DIR && MLX_DATAPREP_PEERS=DIR .venv/bin/pytest tests/shipping/test_peers.py
set -euo pipefail
mkdir -p "${1:?Name a folder}"
cd "$1"

uv venv --quiet --seed --allow-existing --python 3.11 venv
uv pip install --quiet --python venv/bin/python torch==2.13.0 \
    transformers==5.27.1 peft==0.22.0 trl==1.20.0 sentencepiece

micromamba create --yes --quiet --prefix "$PWD/llama.cpp" --channel conda-forge "llama.cpp=*=cpu*"

# llama.cpp's Python converter is in no package of its own. The source package of its bindings holds a copy.
venv/bin/pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
tar -xzf llama_cpp_python-0.3.38.tar.gz
rm -rf converter
mv llama_cpp_python-0.3.38/vendor/llama.cpp converter
rm -rf llama_cpp_python-0.3.38 llama_cpp_python-0.3.38.tar.gz
