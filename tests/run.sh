#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest: bash tests/run.sh -k qlora
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/setup.sh"
set_up requirements-dev.txt
cd "$checkout"
bash tests/install_apart.sh
# A file stays with one worker, so that its shared fixtures are made once.
exec python -m pytest -n 2 --dist loadfile "$@"
