#!/usr/bin/env bash
# Sourced by the other scripts: makes .venv with trainmon and its development tools, and activates it.
# PYTHON chooses the interpreter (3.10 or later).
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
wanted=$(cat "$root/setup.cfg" "$root/scripts/constraints.txt" | cksum)
if [ "$(cat "$root/.venv/installed" 2>/dev/null)" != "$wanted $root" ]; then
    echo "Setting up $root/.venv ..." >&2
    [ -x "$root/.venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    # torch goes first and alone, so that no other package's requirement picks its version.
    "$root/.venv/bin/python" -m pip install --quiet -r "$root/scripts/constraints.txt"
    (cd "$root" && .venv/bin/python -m pip install --quiet -c scripts/constraints.txt -e ".[dev]")
    echo "$wanted $root" >"$root/.venv/installed"
fi
export PATH="$root/.venv/bin:$PATH"
