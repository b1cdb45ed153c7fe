#!/usr/bin/env bash
# Set up .venv with the given extras, unless it has them, and print the path of its Python.
# Usage: scripts/setup.sh hf,test        FSDPFIX_VENV moves the folder; PYTHON picks the base.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${FSDPFIX_VENV:-$root/.venv}
ready=$venv/.ready-$1

if [[ ! -e $ready || $root/pyproject.toml -nt $ready ]]; then
    echo "Installing fsdpfix[$1] in $venv (first run only)"
    # The docs' figures are from torch 2.13. A GPU needs whichever build suits its driver.
    torch=torch==2.13.0
    if nvidia-smi -L 2>/dev/null | grep -q GPU; then torch='torch>=2.6'; fi
    [[ -x $venv/bin/python ]] || "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet "$torch" --editable "${root}[$1]"
    touch "$ready"
fi >&2
echo "$venv/bin/python"
