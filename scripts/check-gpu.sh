#!/usr/bin/env bash
# Set up, then check fsdpfix on this machine's first GPU. See docs/dev/testing.md, or pass --help.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=$(bash scripts/setup.sh test,quantized)
PYTHONPATH=$PWD/tests${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m gpu_check "$@"
