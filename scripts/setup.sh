#!/usr/bin/env bash
# Makes .venv, with the pinned dependencies. Arguments go to `uv pip install`; the default is the core install.
set -euo pipefail
cd "$(dirname "$0")/.."

# uv can bring a Python that is new enough for mlx-lm, which macOS's own is not.
if command -v uv >/dev/null 2>&1; then
  uv=uv
else
  uv=.tools/bin/uv
  if [ ! -x "$uv" ] && ! python3 -m pip install --quiet --disable-pip-version-check --target .tools uv; then
    echo "Cannot install uv with pip. Install it another way, such as 'brew install uv', and run this again." >&2
    exit 2
  fi
fi

if ! .venv/bin/python -c '' 2>/dev/null; then
  "$uv" venv --quiet --clear --python "${PYTHON_VERSION:->=3.11,<3.15}" .venv
fi
if [ $# -eq 0 ]; then
  set -- --editable .
fi
"$uv" pip install --quiet --compile-bytecode --python .venv/bin/python --constraints constraints.txt "$@"
# Where Python may not write bytecode itself, every start would compile the project again.
.venv/bin/python -m compileall -q mlx_dataprep
