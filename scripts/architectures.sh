#!/usr/bin/env bash
# Sets everything up, then scores where faults are placed in the architectures of transformers. See `--help`.
source "$(dirname "$0")/env.sh"
cd "$root/scripts"
exec python -m architectures "$@"
