"""The memory that the run needs on this machine, planned for rows of the trial's lengths."""

import resource
import sys
from collections.abc import Iterator

import psutil
import torch

from ding_llm.config.machine import GB, Machine
from ding_llm.errors import InputError
from ding_llm.model.memory import total_bytes

from .layout import Layout, Place, Run, lay_out
from .plan_report import gb, listed
from .record import Trial
from .remedies import remedies
from .report import Finding
from .shape import real_shape

LESS_MEMORY = (
    "Set lora.rank, train.optimizer=adamw_8bit or train.activation_checkpointing=true, lower "
    "train.tokens_per_microbatch or rollout.max_concurrent_samples, or raise distributed.learners."
)


def held_bytes() -> int:
    """The RAM of this process."""
    return int(psutil.Process().memory_info().rss)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory(trial: Trial) -> Iterator[Finding]:
    """Whether the run's own sizes fit the GPUs and the RAM."""
    shape = real_shape(trial) if trial.learner else None
    if not trial.learner or not shape:
        return
    machine = _this_machine(trial)
    process_bytes = None if machine.gpus else trial.runtime_bytes  # CUDA has yet to load its libraries.
    run = Run(trial.policy.models.source, trial.learner.helpers, shape, is_here=True, process_bytes=process_bytes)
    try:
        layout = lay_out(trial.cfg, run, machine)
    except InputError as error:  # The other findings still stand.
        yield Finding("Memory", "skip", str(error))
        return
    text = _describe(trial, layout)
    if all(place.fits for place in layout.places):
        yield Finding("Memory", "ok", text)
        return
    ways = "; or with ".join(map(str, remedies(trial.cfg, run, machine)))
    is_over = any(place.capacity and place.peak > place.capacity for place in layout.places)
    yield Finding("Memory", "fail" if is_over else "warn", text, f"It fits with {ways}." if ways else LESS_MEMORY)


def _this_machine(trial: Trial) -> Machine:
    """A cluster is taken to have enough machines like this one."""
    roles, device = trial.cfg.distributed, trial.policy.device
    nodes = 1 if roles.address in (None, "local") else roles.learners + roles.collectors + roles.evaluator
    ram_gb = total_bytes(torch.device("cpu")) / GB
    if device.type != "cuda":
        return Machine(ram_gb=ram_gb, nodes=nodes)
    return Machine(torch.cuda.device_count(), total_bytes(device) / GB, ram_gb, nodes)


def _describe(trial: Trial, layout: Layout) -> str:
    def need(place: Place) -> str:
        where = "of RAM" if place is layout.host else f"on the GPU of {place.name}"
        return f"{gb(place.peak)} {where} ({listed(place)}), of {gb(place.capacity or 0)}"

    text = f"About {'; '.join(map(need, layout.places))}. That is an estimate"
    if trial.cut_by_trial:
        text += " for replies no longer than the trial's"
    return f"{text}. In the trial, this process peaked at a measured {gb(trial.peak_bytes)}."
