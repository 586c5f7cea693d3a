"""The largest training passes that TRL has room for, which it does not choose by itself."""

from .workloads import Shape, Workload

VLLM_MEMORY_SHARE = 0.3  # TRL's default.
# fp32 weights, gradients and two moments, and autocast's copy of the weights.
_BYTES_PER_PARAMETER = 18
_CPU_ROWS = 2


def attempts(shape: Shape, workload: Workload, steps: int, free_bytes: float) -> list[tuple[int, bool]]:
    """The rows in a pass, and whether to checkpoint activations. The next is tried if memory runs out."""
    if not free_bytes:
        return [(_CPU_ROWS, False)]
    # What a layer keeps of a token for the backward pass, in mixed precision.
    row_bytes = workload.longest_row(steps) * shape.layers * (30 * shape.hidden + 8 * shape.mlp)
    fitting = (free_bytes - _BYTES_PER_PARAMETER * shape.parameters) / row_bytes
    divisors = [rows for rows in range(workload.rows, 0, -1) if workload.rows % rows == 0]
    return [(rows, False) for rows in divisors if rows <= max(fitting, 1)] + [(1, True)]
