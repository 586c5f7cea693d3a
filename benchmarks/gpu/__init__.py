"""The GPU workloads of `make bench` and `make gpu-report`. docs/gpu-benchmarks.md has the method."""
