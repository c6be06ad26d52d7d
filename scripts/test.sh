#!/usr/bin/env bash
# Sets everything up, then runs the tests. `--quick` leaves out the slow ones; other arguments go to pytest.
source "$(dirname "$0")/env.sh"
cd "$root"
if [ "${1:-}" = --quick ]; then
    shift
    set -- -m "not slow" "$@"
fi
exec python -m pytest -n 2 "$@"
