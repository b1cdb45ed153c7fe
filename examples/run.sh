#!/usr/bin/env bash
# Set up, then run finetune.py. Arguments go to finetune.py.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
extras=hf
if [[ " $* " == *" --quantize"* ]]; then extras=hf,quantized; fi
python=$(bash "$here/../scripts/setup.sh" $extras)
exec "$python" "$here/finetune.py" "$@"
