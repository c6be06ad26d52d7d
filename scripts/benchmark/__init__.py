"""The benchmark behind docs/performance.md. `scripts/benchmark.sh` runs it."""
