"""The GPU workloads of `make bench` and `make gpu-report`. docs/reference/benchmarks.md has the method."""
