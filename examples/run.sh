#!/usr/bin/env bash
# Set up, then run finetune.py, or sweep.py if the first argument is "sweep". It gets the others.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
script=finetune extras=hf
if [[ ${1:-} == sweep ]]; then script=sweep && shift; fi
if [[ " $* " == *" --quantize"* ]]; then extras=hf,quantized; fi
python=$(bash "$here/../scripts/setup.sh" $extras)
exec "$python" "$here/$script.py" "$@"
