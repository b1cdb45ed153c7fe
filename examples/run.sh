#!/usr/bin/env bash
# Set up a virtual environment, once, and run finetune.py in it. Arguments go to finetune.py.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="${FSDPFIX_VENV:-$root/.venv-example}"

if [ ! -e "$venv/.ready" ] || [ "$root/pyproject.toml" -nt "$venv/.ready" ]; then
  echo "Setting up $venv (first run only)"
  torch="torch==2.13.0"
  if nvidia-smi -L 2>/dev/null | grep -q GPU; then torch="torch>=2.6"; fi
  if command -v uv >/dev/null; then
    uv venv --quiet --allow-existing --python "${PYTHON:-python3}" "$venv"
    uv pip install --quiet --python "$venv/bin/python" "$torch" --editable "${root}[hf]"
  else
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet "$torch" --editable "${root}[hf]"
  fi
  touch "$venv/.ready"
fi
exec "$venv/bin/python" "$root/examples/finetune.py" "$@"
