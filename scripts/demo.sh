#!/usr/bin/env bash
# Sets everything up, then runs the demo. Arguments go to `trainmon demo`.
source "$(dirname "$0")/env.sh"
exec trainmon demo "$@"
