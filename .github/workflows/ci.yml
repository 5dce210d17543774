name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-15]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      PYTHON_VERSION: ${{ matrix.python }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: bash .ci/run
      - name: Self-test on the runner's own device
        if: runner.os == 'macOS' && !cancelled()
        run: .venv/bin/mlx-dataprep doctor --self-test

  other-runtimes:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - uses: mamba-org/setup-micromamba@v2
      - run: bash scripts/setup.sh --editable '.[all]' --group dev
      - run: UV_TORCH_BACKEND=cpu bash scripts/install_peers.sh "$RUNNER_TEMP/peers"
      - name: Compare with PEFT, transformers, llama.cpp and TRL
        run: MLX_DATAPREP_PEERS="$RUNNER_TEMP/peers" .venv/bin/pytest -m peers

  install:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: bash scripts/check_install.sh
