"""This package measures the figures in docs/performance.md. `scripts/benchmark.sh` runs it."""
