#!/usr/bin/env bash
# Set up, then run the quick tests. Arguments go to pytest: `-m slow` runs the others.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=$(bash scripts/setup.sh test,quantized,torchao,methods)
exec "$python" -m pytest -q -m "not slow" "$@"
