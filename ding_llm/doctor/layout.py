"""Where a run's processes go on a machine, and what each GPU and the host then hold in each phase."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ding_llm.cluster.placement import gpus_beyond_ranks, learner_gpus, sampler_gpus
from ding_llm.config import Config
from ding_llm.config.machine import GB, Machine
from ding_llm.errors import InputError
from ding_llm.model.memory import CUDA_CONTEXT, FP32, USABLE_SHARE
from ding_llm.model.source import ModelSource
from ding_llm.model.workload import Workload
from ding_llm.policies.learner.budget import PHASES, Budget, Device, Parts, Phases
from ding_llm.policies.learner.sizes import (
    Sizes,
    as_sampler,
    fit_sizes,
    fixed_sizes,
    make_budget,
    samples,
    sizes_in,
)
from ding_llm.rollout.engines import engine_name
from ding_llm.rollout.vllm.memory import VllmMemory, can_split, parked_bytes, token_table_bytes
from ding_llm.rollout.vllm.settings import sleeps

# The RAM of a process before it has weights: Python, torch and transformers, and on a GPU also CUDA's libraries and the
# compiler's workers. The first figure and Ray's are measured, and the others assumed.
_PROCESS = {"cpu": 0.66e9, "cuda": 3e9}
_VLLM_PROCESS = {"cpu": 1e9, "cuda": 4e9}
_RAY = 0.45e9


class Place(NamedTuple):
    """One kind of GPU, or the RAM of the fullest machine."""

    name: str
    phases: Phases
    capacity: float | None
    usable: float | None
    """What may be planned with."""

    @property
    def fullest(self) -> str:
        return max(self.phases, key=self.total)

    @property
    def peak(self) -> float:
        return self.total(self.fullest)

    @property
    def fits(self) -> bool:
        return self.holds(self.peak)

    def holds(self, size: float) -> bool:
        return self.usable is None or size <= self.usable + 1  # A cache takes all the room, to within rounding.

    def total(self, phase: str) -> float:
        return sum(self.phases[phase].values())


class _Process(NamedTuple):
    name: str
    gpus: float
    on_device: Phases
    on_host: Phases


@dataclass(frozen=True)
class Run:
    """What a layout needs to know of a run, beside its config."""

    source: ModelSource
    helpers: Collection[str]
    work: Workload | None = None
    """None: as the config's limits allow."""
    is_here: bool = False
    """Whether it is for this machine. Any other is taken to have vLLM, and GPUs that compute in bf16."""
    process_bytes: float | None = None
    """The RAM that a process takes before it has weights, if that has been measured."""


@dataclass(frozen=True)
class Layout:
    budget: Budget
    sizes: Sizes
    vllm: VllmMemory | None
    gpus: list[Place]
    host: Place
    gpus_needed: int
    obstacles: list[str]
    """What keeps the run from starting, beside the memory."""

    @property
    def places(self) -> list[Place]:
        return [*self.gpus, self.host]

    @property
    def fits(self) -> bool:
        return not self.obstacles and all(place.fits for place in self.places)


def lay_out(cfg: Config, run: Run, machine: Machine) -> Layout:
    """The sizes that the run would choose on the machine, and its memory at those."""
    device = torch.device("cuda" if machine.gpus else "cpu")
    roles = cfg.distributed
    if machine.gpus and 0 in (roles.gpus_per_learner, roles.gpus_per_collector):
        raise InputError("A plan for GPUs gives each process some. Unset distributed.gpus_per_learner and _collector.")
    budget, sizes = _sized(cfg, run, machine, device)
    processes = list(_ranks(budget, sizes, run, device))
    if budget.engine:
        for name, count in (("collector", roles.collectors), ("evaluator", int(roles.evaluator))):
            if count:
                processes += [_sampler(name, *_sized(as_sampler(cfg), run, machine, device), run, device)] * count

    vllm = None
    if budget.engine == "vllm":
        vllm = budget.vllm_alone() if roles.collectors else budget.vllm_beside(sizes)
    needed = math.ceil(round(sum(process.gpus for process in processes), 6))
    if vllm and machine.gpus:
        needed += gpus_beyond_ranks(roles, cfg.vllm, device)
    kinds = {process.name: process for process in processes}
    gpus = [_gpu(process, machine) for process in kinds.values() if machine.gpus]
    host = _host(processes, machine, uses_ray=len(processes) > 1)
    obstacles = list(_obstacles(budget, vllm, needed, machine))
    return Layout(budget, sizes, vllm, gpus, host, needed, obstacles)


def _sized(cfg: Config, run: Run, machine: Machine, device: torch.device) -> tuple[Budget, Sizes]:
    given = sizes_in(cfg)
    engine = engine_name(cfg, run.source, device, assume_vllm=not run.is_here) if samples(cfg) else None
    if not machine.gpus:
        sizes = replace(fixed_sizes(device), **given)
        room = Device(math.inf, math.inf, gpus=0)
        return make_budget(
            cfg, run.source, run.helpers, sizes.frozen_dtype, torch.float32, engine, room, run.work
        ), sizes
    has_bf16 = not run.is_here or torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if cfg.model.autocast and has_bf16 else torch.float32
    room = Device(machine.gpu_gb * GB, machine.gpu_gb * GB - CUDA_CONTEXT, machine.gpus)
    budget = make_budget(cfg, run.source, run.helpers, given.get("frozen_dtype"), dtype, engine, room)
    sizes = fit_sizes(budget, given)  # A run chooses them before it has seen a row.
    return replace(budget, work=run.work or budget.work), sizes


def _ranks(budget: Budget, sizes: Sizes, run: Run, device: torch.device) -> Iterator[_Process]:
    """The ranks after the first differ only in whether vLLM is on their GPU."""
    cfg, ranks = budget.cfg, budget.policy.ranks
    share = learner_gpus(cfg.distributed, device)
    own: Parts = {"processes": run.process_bytes or _PROCESS[device.type]}
    first = own | {"reward models": budget.rewards.on_host if budget.learner_scores else 0}
    beside = 0
    if budget.own_engine == "vllm":
        vllm = budget.vllm_beside(sizes)
        first |= _vllm_on_host(cfg, run, vllm, device)
        # A LoRA base is not sent again, so vLLM cannot drop it for its sleep.
        if device.type == "cuda" and sleeps(cfg) and budget.policy.parameters.adapter:
            first["sleeping vLLM's weights"] = parked_bytes(vllm, budget.policy)
        beside = vllm.gpus
    yield _Process("rank 0" if ranks > 1 else "learner", share, budget.learner(sizes), _with_files(budget, first, 0))
    for start, stop in ((1, min(beside, ranks)), (max(beside, 1), ranks)):
        if start < stop:
            name = f"rank {start}" if start == stop - 1 else f"ranks {start} to {stop - 1}"
            process = _Process(name, share, budget.learner(sizes, start), _with_files(budget, own, start))
            yield from [process] * (stop - start)


def _with_files(budget: Budget, parts: Parts, rank: int) -> Phases:
    """A rank's RAM, with what passes through it from and to the disk."""
    policy = budget.policy
    read, written = 0.0, 0.0
    if not policy.on_cpu:  # Weights are mapped from their files, and copied only to be widened or fused.
        models = budget.models.values()
        read = max(
            FP32 * model.largest_piece() if model.dtype == "float32" else 2 * model.parameters.largest_layer
            for model in models
        )
        if policy.ranks == 1:  # safetensors copies all that it writes before it begins. Ranks write tensor by tensor.
            written = sum(model.gradients() + model.optimizer_state() for model in budget.trained)
        else:
            written = FP32 * policy.largest_piece() / (policy.ranks if rank else 1)
    if rank == 0 and policy.parameters.adapter and (policy.ranks > 1 or budget.cfg.lora.save == "merged"):
        written += policy.stand_in("float32")
    phases = dict.fromkeys(PHASES, parts)
    return phases | {"load": parts | {"copies that are read": read}, "save": parts | {"copies to write": written}}


def _sampler(name: str, budget: Budget, sizes: Sizes, run: Run, device: torch.device) -> _Process:
    cfg = budget.cfg
    on_host = {"processes": run.process_bytes or _PROCESS[device.type], "reward models": budget.rewards.on_host}
    if budget.engine == "vllm":
        on_host |= _vllm_on_host(cfg, run, budget.vllm_alone(), device)
    gpus = sampler_gpus(cfg.distributed, cfg.vllm, device)
    return _Process(name, gpus, budget.sampler(sizes), dict.fromkeys(PHASES, on_host))


def _vllm_on_host(cfg: Config, run: Run, vllm: VllmMemory, device: torch.device) -> Parts:
    """With several workers, vLLM has one more process that drives them."""
    parts = {"vLLM's processes": _VLLM_PROCESS[device.type] * (vllm.gpus + (vllm.gpus > 1))}
    if device.type == "cpu":  # The first worker's part is counted with the process that starts it.
        parts["vLLM's other workers"] = (vllm.gpus - 1) * vllm.awake
    else:
        parts["vLLM's token tables"] = token_table_bytes(cfg, vllm, run.source.config)
    return parts


def _gpu(process: _Process, machine: Machine) -> Place:
    capacity = machine.gpu_gb * GB * min(process.gpus, 1)
    phases = {phase: parts | {"CUDA": CUDA_CONTEXT} for phase, parts in process.on_device.items()}
    return Place(process.name, phases, capacity, CUDA_CONTEXT + USABLE_SHARE * (capacity - CUDA_CONTEXT))


def _host(processes: list[_Process], machine: Machine, uses_ray: bool) -> Place:
    """The ranks fill the machines in order, and the samplers follow. On CPUs, the processes are dealt out."""
    nodes: dict[int, dict[str, Counter[str]]] = defaultdict(lambda: {phase: Counter() for phase in PHASES})
    gpus_taken = 0.0
    for index, process in enumerate(processes):
        node = min(int(gpus_taken + 1e-6) // machine.gpus, machine.nodes - 1) if machine.gpus else index % machine.nodes
        gpus_taken += process.gpus
        for phase, parts in nodes[node].items():
            parts.update(process.on_host[phase])
            if not machine.gpus:
                parts.update(process.on_device[phase])
    ram = machine.ram_gb * GB if machine.ram_gb else None
    ray = {"Ray": _RAY if uses_ray else 0}
    hosts = [
        Place("RAM", {phase: {**parts, **ray} for phase, parts in node.items()}, ram, ram and USABLE_SHARE * ram)
        for node in nodes.values()
    ]
    return max(hosts, key=lambda host: host.peak)


def _obstacles(budget: Budget, vllm: VllmMemory | None, needed: int, machine: Machine) -> Iterator[str]:
    if needed > machine.gpus * machine.nodes:
        yield f"It takes {needed} GPUs, and there are {machine.gpus * machine.nodes}."
    if vllm is None:
        return
    if machine.nodes > 1 and vllm.gpus > machine.gpus > 0:
        yield f"One vLLM stays on one machine, which has fewer than {vllm.gpus} GPUs."
    if not can_split(budget.policy.shapes, vllm.gpus):
        yield f"vLLM cannot split this model's attention heads over {vllm.gpus} GPUs."
    settings = budget.cfg.vllm
    if not vllm.has_room and (settings.kv_cache_gb or settings.gpu_memory_utilization):
        key = "kv_cache_gb" if settings.kv_cache_gb else "gpu_memory_utilization"
        yield f"vllm.{key} leaves vLLM no cache for a row of {budget.work.longest_row:,} tokens."
