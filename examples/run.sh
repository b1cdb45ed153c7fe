#!/usr/bin/env bash
# Set up, then run finetune.py. Arguments go to finetune.py.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
python=$(bash "$here/../scripts/setup.sh" hf)
exec "$python" "$here/finetune.py" "$@"
