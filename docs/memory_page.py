"""Writes the table of docs/memory.md from the planner: python docs/memory_page.py."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from ding_llm.config import load_config
from ding_llm.config.machine import GB
from ding_llm.doctor import Machine, Plan, plan

PAGE = Path(__file__).with_name("memory.md")
_SCRATCH = tempfile.TemporaryDirectory()


def _sizes(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return {"model_type": model_type, **dict(zip(names, sizes, strict=True)), **others}


_QWEN2 = {"vocab_size": 152064, "max_position_embeddings": 32768}
_QWEN3 = {"vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128}
MODELS = {
    "Qwen/Qwen3-4B": _sizes("qwen3", 36, 2560, 9728, 32, 8, tie_word_embeddings=True, **_QWEN3),
    "Qwen/Qwen2.5-7B-Instruct": _sizes("qwen2", 28, 3584, 18944, 28, 4, **_QWEN2),
    "Qwen/Qwen3-8B": _sizes("qwen3", 36, 4096, 12288, 32, 8, **_QWEN3),
    "Qwen/Qwen2.5-14B-Instruct": _sizes("qwen2", 48, 5120, 13824, 40, 8, **_QWEN2),
    "Qwen/Qwen2.5-32B-Instruct": _sizes("qwen2", 64, 5120, 27648, 40, 8, **_QWEN2),
    "meta-llama/Llama-3.3-70B-Instruct": _sizes(
        "llama", 80, 8192, 28672, 64, 8, vocab_size=128256, max_position_embeddings=131072
    ),
}
"""The sizes in these models' public configs, so that the table needs no Hub."""

STEP = "rollout.prompts_per_step=64", "rollout.max_new_tokens=1024"
RUNS = [
    ("Qwen/Qwen3-8B", "1x16", "lora.rank=16 model.frozen_dtype=nf4"),
    ("Qwen/Qwen3-8B", "1x24", "lora.rank=16"),
    ("Qwen/Qwen3-4B", "1x80", "rollout.engine=vllm"),
    ("Qwen/Qwen3-4B", "2x80", "distributed.learners=2"),
    ("Qwen/Qwen2.5-7B-Instruct", "8x80", "distributed.learners=4 distributed.collectors=4"),
    ("Qwen/Qwen2.5-14B-Instruct", "8x80", "distributed.learners=8"),
    ("Qwen/Qwen2.5-32B-Instruct", "8x80", "distributed.learners=8 lora.rank=16"),
    ("Qwen/Qwen2.5-32B-Instruct", "8x80", "distributed.learners=8"),
    ("meta-llama/Llama-3.3-70B-Instruct", "8x80", "distributed.learners=8 lora.rank=16"),
]


def plan_of(name: str, machine: Machine | str, *settings: str, base: Any = None) -> Plan:
    """The plan of a run of one of `MODELS`, with settings on top of a `base` config."""
    folder = Path(_SCRATCH.name, name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODELS[name]), encoding="utf-8")
    return plan(load_config(base, [f"model.path={folder}", *settings]), machine)


def table() -> str:
    lines = [
        "| model | keys | GPUs | kept | training | vLLM's GPUs | vLLM's cache | RAM | fits |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for name, gpus, settings in RUNS:
        layout = plan_of(name, gpus, *STEP, *settings.split()).layout
        vllm = layout.vllm
        cells = [
            name.partition("/")[2].removesuffix("-Instruct"),
            " ".join(f"`{setting}`" for setting in settings.split()),
            gpus.replace("x", " x "),
            f"{sum(layout.budget.kept().values()) / GB:.0f}",
            f"{layout.gpus[0].total('training') / GB:.0f}",
            str(vllm.gpus) if vllm else "",
            f"{vllm.cached_tokens / 1e3:,.0f}k" if vllm and layout.fits else "",
            f"{layout.host.peak / GB:.0f}",
            "yes" if layout.fits else "no",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "".join(f"{line}\n" for line in lines)


def page() -> str:
    return re.sub(r"(?m)^\| model \| keys .*\n(\|.*\n)*", lambda _: table(), PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
