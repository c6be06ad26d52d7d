#!/usr/bin/env bash
# Refreshes the TensorBoard tab's libraries and their licences from npm. Change the versions here.
set -euo pipefail
vendor=$(cd "$(dirname "$0")/.." && pwd)/tb_plugin/trainmon_tb/static/vendor
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
mkdir -p "$vendor"

# take PACKAGE FILE:NAME...
take() {
    local archive
    archive=$work/$(npm pack --silent --pack-destination "$work" "$1")
    shift
    for pair in "$@"; do
        tar -xzOf "$archive" "package/${pair%:*}" >"$vendor/${pair#*:}"
    done
}

# htm's standalone build has Preact and its hooks inside, so it needs no import map, which TensorBoard would block.
take htm@3.1.1 preact/standalone.module.js:preact-htm.js LICENSE:htm.LICENSE.txt
take preact@10.29.8 LICENSE:preact.LICENSE.txt
take uplot@1.6.32 dist/uPlot.esm.js:uplot.js dist/uPlot.min.css:uplot.css LICENSE:uplot.LICENSE.txt
