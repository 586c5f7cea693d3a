"""Checks that this machine has the GPUs, the packages and the files of code that a config names."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch

from ding_llm.config import Config
from ding_llm.config.checks import Finding
from ding_llm.config.schema import covers
from ding_llm.errors import install_command
from ding_llm.model.gpu.parts import check_kernels_key
from ding_llm.model.probe import pick_device

from .algorithm import is_online
from .attempts import refusal
from .resources import uses_ray, uses_vllm
from .stand_ins import own_code


def machine_findings(cfg: Config) -> Iterator[Finding]:
    yield from refusal("model.device", pick_device, cfg.model, of_machine=True)
    has_cuda = cfg.model.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda" if has_cuda else "cpu")
    yield from refusal("model.kernels", check_kernels_key, cfg.model, device, of_machine=True)
    yield from _missing_extras(cfg)
    yield from _missing_code(cfg)


def _missing_extras(cfg: Config) -> Iterator[Finding]:
    """These are only looked for, as they take seconds to import."""
    needs = [
        (_runs_vllm_here(cfg), "rollout.engine=vllm needs vLLM", "vllm", "vllm"),
        (uses_ray(cfg), "A run of several processes needs Ray", "ray", "ray"),
        (cfg.wandb.enable, "wandb.enable needs Weights & Biases", "wandb", "wandb"),
        (cfg.model.frozen_dtype == "nf4", "model.frozen_dtype=nf4 needs bitsandbytes", "bitsandbytes", "nf4"),
    ]
    for is_needed, need, module, extra in needs:
        if is_needed and find_spec(module) is None:
            yield Finding(f"{need}, which is not installed. Run: {install_command(extra)}", of_machine=True)


def _missing_code(cfg: Config) -> Iterator[Finding]:
    """Each `file.py:name` whose file is not there."""
    for place, name in own_code(cfg).items():
        file = name.rpartition(":")[0]
        is_read = is_online(cfg) or not covers(["reward"], place)
        if is_read and file.endswith(".py") and not os.path.isfile(os.path.expanduser(file)):
            text = f"The file {file} does not exist. Check the path; it starts from {Path.cwd()}."
            yield Finding(text, place, of_machine=True)


def _runs_vllm_here(cfg: Config) -> bool:
    """In a cluster that is joined, the collectors and the evaluator may be on other machines."""
    roles = cfg.distributed
    is_elsewhere = roles.address not in (None, "local") and roles.collectors and (roles.evaluator or not cfg.evaluates)
    return uses_vllm(cfg) and not is_elsewhere
