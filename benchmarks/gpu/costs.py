"""The least arithmetic and memory traffic that a step needs, and the share of a device's ceilings that they make."""

from dataclasses import dataclass

from .workloads import Shape, Workload

# In fp32: the gradient is written, and AdamW reads four values and writes three.
_UPDATE_BYTES = 4 * (1 + 4 + 3)


@dataclass(frozen=True)
class Cost:
    flops: int
    traffic_bytes: int

    def shares(self, seconds: float, flops_per_s: float, bytes_per_s: float) -> tuple[float, float]:
        """The shares of the matmul peak and of the memory bandwidth."""
        return self.flops / seconds / flops_per_s, self.traffic_bytes / seconds / bytes_per_s


def sampling_cost(shape: Shape, workload: Workload, step: int, value_bytes: int) -> Cost:
    """Each pass reads the weights once. Each pass after the prefill also reads every distinct key and value once."""
    passes = workload.new_tokens - 1
    keys_read = passes * _distinct_prompt_tokens(workload, step) + workload.rows * _sum_to(passes)
    weights_read = workload.new_tokens * (shape.layer_weights + shape.head_weights)
    values = weights_read + keys_read * 2 * shape.kv_width * shape.layers
    return Cost(forward_flops(shape, workload, step), values * value_bytes)


def training_cost(shape: Shape, workload: Workload, step: int, value_bytes: int) -> Cost:
    """A forward pass, a backward pass of twice its arithmetic, and the update. Activations count as no traffic."""
    weights_read = 2 * (shape.layer_weights + shape.head_weights)
    traffic = weights_read * value_bytes + shape.parameters * _UPDATE_BYTES
    return Cost(3 * forward_flops(shape, workload, step), traffic)


def forward_flops(shape: Shape, workload: Workload, step: int) -> int:
    """One pass over each distinct token: a shared prefix counts once, and a reply's last token is never read."""
    read_per_reply, preamble = workload.new_tokens - 1, workload.preamble_tokens
    tokens = _distinct_prompt_tokens(workload, step) + workload.rows * read_per_reply
    predictions = workload.prompts + workload.rows * read_per_reply
    query_key_pairs = _sum_to(preamble)
    for length in workload.prompt_lengths(step):
        query_key_pairs += _sum_to(length) - _sum_to(preamble)
        query_key_pairs += workload.samples * (_sum_to(length + read_per_reply) - _sum_to(length))
    attention = 2 * shape.hidden * shape.layers * query_key_pairs
    return 2 * (shape.layer_weights * tokens + shape.head_weights * predictions + attention)


def _distinct_prompt_tokens(workload: Workload, step: int) -> int:
    return sum(workload.prompt_lengths(step)) - (workload.prompts - 1) * workload.preamble_tokens


def _sum_to(last: int) -> int:
    return last * (last + 1) // 2
