"""The models' shapes, the workloads, and their prompts."""

import itertools
import random
from dataclasses import dataclass
from string import ascii_letters

BYTE_TOKENS = 256


@dataclass(frozen=True)
class Shape:
    """The sizes of a Qwen2 model."""

    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int
    tied: bool

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    @property
    def layer_weights(self) -> int:
        """The weights in the matrices of all layers."""
        return self.layers * self.hidden * (2 * self.hidden + 2 * self.kv_width + 3 * self.mlp)

    @property
    def head_weights(self) -> int:
        return self.hidden * self.vocab

    @property
    def parameters(self) -> int:
        """All parameters but the norms and biases."""
        return self.layer_weights + self.head_weights * (1 if self.tied else 2)


SHAPES = {
    "tiny": Shape(hidden=64, mlp=128, layers=2, heads=2, kv_heads=1, vocab=512, tied=True),
    "0.5B": Shape(hidden=896, mlp=4864, layers=24, heads=14, kv_heads=2, vocab=151936, tied=True),
    "1.5B": Shape(hidden=1536, mlp=8960, layers=28, heads=12, kv_heads=2, vocab=151936, tied=True),
    "7B": Shape(hidden=3584, mlp=18944, layers=28, heads=28, kv_heads=4, vocab=152064, tied=False),
}


@dataclass(frozen=True)
class Workload:
    """One GRPO step. A prompt is a preamble that all share, worked examples of its own, and a question."""

    prompts: int
    samples: int
    new_tokens: int
    examples: int = 0
    preamble_tokens: int = 30
    # The mean lengths in GSM8K's test set, by SmolLM2's tokenizer.
    question_tokens: int = 62
    example_tokens: int = 191

    @property
    def rows(self) -> int:
        return self.prompts * self.samples

    def prompt_lengths(self, step: int) -> list[int]:
        """The lengths of a step's prompts. They vary between prompts and between steps, as in a real run."""
        rng = random.Random(step)
        means = [self.question_tokens] + [self.example_tokens] * self.examples
        return [
            self.preamble_tokens + sum(round(mean * rng.uniform(0.4, 1.6)) for mean in means)
            for _ in range(self.prompts)
        ]

    def longest_row(self, steps: int) -> int:
        return max(max(self.prompt_lengths(step)) for step in range(steps)) + self.new_tokens

    def work(self, step: int) -> dict[str, int]:
        """What every side must have done in this step."""
        return {
            "trained_rows": self.rows,
            "prompt_tokens": self.samples * sum(self.prompt_lengths(step)),
            "reply_tokens": self.rows * self.new_tokens,
        }


WORKLOADS = {
    "math": Workload(prompts=32, samples=8, new_tokens=256),
    "long": Workload(prompts=8, samples=8, new_tokens=1024),
    "context": Workload(prompts=16, samples=8, new_tokens=64, examples=10),
}
_SHORT = {"preamble_tokens": 3, "question_tokens": 6, "example_tokens": 8}
_TINY_WORKLOADS = {
    "math": Workload(prompts=4, samples=2, new_tokens=6, **_SHORT),
    "long": Workload(prompts=2, samples=2, new_tokens=20, **_SHORT),
    "context": Workload(prompts=2, samples=2, new_tokens=4, examples=2, **_SHORT),
}


def workload_for(name: str, shape_name: str) -> Workload:
    return (_TINY_WORKLOADS if shape_name == "tiny" else WORKLOADS)[name]


def words(shape: Shape) -> list[str]:
    """The made-up words that fill the vocabulary, after the bytes and before the padding token."""
    spellings = (itertools.product(ascii_letters, repeat=length) for length in itertools.count(1))
    first = itertools.islice(itertools.chain.from_iterable(spellings), shape.vocab - BYTE_TOKENS - 1)
    return ["".join(letters) for letters in first]


def dataset(workload: Workload, shape: Shape, steps: int) -> list[dict[str, str]]:
    """The prompts of all steps, in order. Each word is one token."""
    vocabulary = words(shape)
    rng = random.Random(0)
    preamble = rng.choices(vocabulary, k=workload.preamble_tokens)
    rows = []
    for step in range(steps):
        for length in workload.prompt_lengths(step):
            prompt = preamble + rng.choices(vocabulary, k=length - len(preamble))
            rows.append({"prompt": "".join(f" {word}" for word in prompt)})
    return rows
