#!/usr/bin/env bash
# Sets everything up, then scores the rules on real small trainings. `--help` lists the options.
source "$(dirname "$0")/env.sh"
cd "$root/scripts"
exec python -m scoring "$@"
