"""What a run holds on a device in each phase of a step. The default sizes, vLLM's share and the doctor all ask here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import torch

from ding_llm.config import Config
from ding_llm.model.memory import (
    CUDA_CONTEXT,
    NCCL_BUFFERS,
    SAMPLER_BYTES,
    USABLE_SHARE,
    Footprint,
    forward_bytes,
    row_state_bytes,
    sampling_bytes,
    slot_bytes,
)
from ding_llm.model.workload import Workload
from ding_llm.policies.presets import preset_of
from ding_llm.rollout.vllm.memory import VllmMemory, plan_vllm
from ding_llm.rollout.vllm.settings import sleeps

from .footprints import RewardModels

if TYPE_CHECKING:
    from .sizes import Sizes

PHASES = ("load", "sampling", "training", "weight update", "save")
Parts: TypeAlias = dict[str, float]
"""Bytes, by what they are for."""
Phases: TypeAlias = dict[str, Parts]
EngineKind: TypeAlias = Literal["vllm", "graph", "eager"]

# The [B, T] tensors of a batch, of its minibatch, of the gradient pass and of a built-in loss: about 32 in fp32.
_BYTES_PER_REPLY_TOKEN = 128
_KEPT_IDS = 256
_EAGER_PREFILL_TOKENS = 2048


class Device(NamedTuple):
    """The GPUs of one machine, or its RAM."""

    total: float
    free: float
    """What one of them has for this run, beside the CUDA context of the process that asks."""
    gpus: int = 1
    """0 for a run on the CPU."""


@dataclass(frozen=True)
class Budget:
    cfg: Config
    models: Mapping[str, Footprint]
    work: Workload
    device: Device
    engine: EngineKind | None
    """What samples, if anything does."""
    shares_prefixes: bool = True
    rewards: RewardModels = field(default_factory=RewardModels)

    @property
    def policy(self) -> Footprint:
        return self.models["policy"]

    @property
    def trained(self) -> list[Footprint]:
        return [self.models[role] for role in ("policy", "critic") if role in self.models]

    @property
    def own_engine(self) -> EngineKind | None:
        """What samples in the learner's process."""
        return None if self.cfg.distributed.collectors else self.engine

    @property
    def learner_scores(self) -> bool:
        """Whether it has the reward models. Collectors leave an evaluation's replies to it."""
        cfg, roles = self.cfg, self.cfg.distributed
        return not roles.collectors or (cfg.evaluates and not roles.evaluator)

    @property
    def learner_room(self) -> float:
        return self._room(self.cfg.distributed.gpus_per_learner)

    @property
    def sampler_room(self) -> float:
        return self._room(self.cfg.distributed.gpus_per_collector)

    # The learner.

    def kept(self, rank: int = 0) -> Parts:
        """What a rank holds through all phases."""
        policy = self.policy
        parts = {
            "weights": sum(model.weights() for model in self.models.values()),
            "optimizer": sum(model.optimizer_state() for model in self.trained),
        }
        if policy.ranks == 1:  # Ranks free theirs after each update.
            parts["gradients"] = sum(model.gradients() for model in self.trained)
        elif not policy.on_cpu:
            parts["NCCL"] = NCCL_BUFFERS
        if rank == 0:
            parts["batch"] = self._batch_bytes()
            if self.learner_scores:
                parts["reward models"] = self.rewards.on_device
            if self.own_engine in ("graph", "eager"):
                whole = replace(policy, ranks=1)
                parts["sampler's weights"] = whole.bf16_copies() + (whole.weights() if policy.ranks > 1 else 0)
        return parts

    def training(self, tokens: float, checkpointing: bool) -> Parts:
        """What training adds to `kept`, with passes of so many tokens."""
        passes = [model.training_pass(tokens, checkpointing) for model in self.trained]
        passes += [model.scoring_pass(tokens) for model in self.models.values()]
        parts = {"training pass": max(passes)}
        if self.policy.ranks > 1:
            parts["gradients"] = sum(model.gradients() for model in self.trained)
        return parts

    def pass_tokens(self, budget: int) -> int:
        """The most tokens in a pass. A long row or pair runs alone, and beside a held prompt a pass takes half."""
        work = self.work
        alone: float = max(work.longest_row, work.longest_episode)
        if preset_of(self.cfg).data == "pairs":
            alone = 2 * work.longest_row - (work.prompt if self.shares_prefixes else 0)
        holds_prompts = self.shares_prefixes and self.policy.ranks == 1
        return int(max(budget, alone, work.prompt + budget // 2 if holds_prompts else 0))

    def vllm_beside(self, sizes: "Sizes") -> VllmMemory:
        """vLLM on the learner's GPUs. It gets what the learner leaves in the fullest phase in which it is awake."""
        passing = [self._in_transit(), *self._loading().values()]
        if not sleeps(self.cfg):
            tokens = self.pass_tokens(sizes.tokens_per_microbatch)
            passing.append(sum(self.training(tokens, sizes.activation_checkpointing).values()))
        return self.vllm_in(self.learner_room - sum(self.kept().values()) - max(passing))

    def vllm_in(self, room: float) -> VllmMemory:
        """vLLM in so much of each of the learner's GPUs."""
        roles = self.cfg.distributed
        gpus_of_ranks = int(roles.learners * min(roles.gpus_per_learner or 1, 1))
        gpus = max(min(gpus_of_ranks, self.device.gpus), 1)
        return plan_vllm(self.cfg, self.policy, self.work, room, self.device.total, gpus)

    def learner(self, sizes: "Sizes", rank: int = 0) -> Phases:
        kept = self.kept(rank)
        in_step = max(self.work.tokens(self.shares_prefixes), self.work.longest_row, self.work.longest_episode)
        tokens = min(self.pass_tokens(sizes.tokens_per_microbatch), in_step)
        transit = {"layers in transit": self._in_transit()}
        phases = {
            "load": {name: kept.get(name, 0) for name in ("weights", "NCCL")} | self._loading(),
            "sampling": dict(kept),
            "training": kept | self.training(tokens, sizes.activation_checkpointing),
            "weight update": kept | transit,
            "save": kept | transit,
        }
        if self.own_engine == "vllm" and rank < (vllm := self.vllm_beside(sizes)).gpus:
            awake = _vllm_parts(vllm)
            frees_memory = sleeps(self.cfg) and not self.policy.on_cpu
            asleep = {"vLLM itself": vllm.overhead} if frees_memory else awake
            phases["training"] |= asleep
            phases["weight update"] |= asleep | {"vLLM's weights": vllm.weights}
            for phase in ("load", "sampling", "save"):
                phases[phase] |= awake
        elif self.own_engine in ("graph", "eager") and rank == 0:
            room = self.learner_room - sum(kept.values())
            phases["sampling"] |= self._built_in(sizes.max_concurrent_samples, room, self.work)
        return phases

    # A collector, or the evaluator.

    def vllm_alone(self) -> VllmMemory:
        """vLLM in a process that does not train."""
        room = self.sampler_room - sum(self._sampler_keeps().values()) - self._received()
        return plan_vllm(self.cfg, self.policy, self._collectors_work(), room, self.device.total)

    def sampler_keeps(self) -> Parts:
        """What it holds beside the engine's cache and passes."""
        if self.engine == "vllm":
            return self._sampler_keeps() | _vllm_parts(self.vllm_alone())
        whole = replace(self.policy, ranks=1)
        if not whole.parameters.adapter and whole.compute_dtype == torch.bfloat16:
            whole = replace(whole, dtype="bfloat16")
        return self._sampler_keeps() | {"weights": whole.weights(), "sampler's weights": whole.bf16_copies()}

    def sampler(self, sizes: "Sizes") -> Phases:
        kept = sampling = self.sampler_keeps()
        if self.engine != "vllm":
            room = self.sampler_room - sum(kept.values()) - self._received()
            sampling = kept | self._built_in(sizes.max_concurrent_samples, room, self._collectors_work())
        is_async = self.cfg.distributed.max_staleness > 0
        return {
            "load": kept if self.engine == "vllm" else kept | self._loading(),
            "sampling": sampling,
            "training": sampling if is_async else kept,
            "weight update": (sampling if is_async else kept) | {"layers in transit": self._received()},
            "save": sampling if is_async else kept,
        }

    def _sampler_keeps(self) -> Parts:
        return {"reward models": self.rewards.on_device, "NCCL": 0 if self.policy.on_cpu else NCCL_BUFFERS}

    def _collectors_work(self) -> Workload:
        return replace(self.work, groups=self.work.groups / (self.cfg.distributed.collectors or 1))

    def _room(self, gpus_of_process: float | None) -> float:
        """What a process may plan with. One that has a part of a GPU keeps to that, whoever else has started."""
        device = self.device
        share = 1 if self.policy.on_cpu else min(gpus_of_process or 1, 1)
        return USABLE_SHARE * min(device.free, share * device.total - (CUDA_CONTEXT if share < 1 else 0))

    def _built_in(self, rows: int, room: float, work: Workload) -> Parts:
        shapes, dtype = self.policy.shapes, self.policy.compute_dtype
        work = replace(work, groups=min(work.groups, rows / work.samples))
        slot = slot_bytes(shapes, dtype)
        tokens = max(work.tokens(self.shares_prefixes), work.longest_row)
        if self.engine == "graph":  # Its cache doubles as needed. Where it cannot, rows wait, so only one has to fit.
            passes = sampling_bytes(shapes, dtype, rows)
            return {
                "sampling pass": passes,
                "KV cache": max(min(2 * tokens * slot, room - passes), work.longest_row * slot),
            }
        prefill = forward_bytes(shapes, dtype, min(work.groups * work.prompt, _EAGER_PREFILL_TOKENS))
        passes = prefill + work.episodes * (shapes.vocabulary * SAMPLER_BYTES + row_state_bytes(shapes, dtype))
        copies = 3 if self.shares_prefixes else 1.5  # The pool grows by half, and decoding rows read a copy.
        return {"sampling pass": passes, "KV cache": copies * tokens * slot}

    def _batch_bytes(self) -> float:
        """Rank 0 holds the whole batch, padded to its longest row."""
        work, rollout = self.work, self.cfg.rollout
        kept_ids = rollout.top_k or (_KEPT_IDS if rollout.top_p < 1 or rollout.min_p else 0)
        per_reply_token = _BYTES_PER_REPLY_TOKEN + 2 * 4 * kept_ids
        return work.episodes * (2 * 8 * work.longest_row + per_reply_token * (work.longest_row - work.prompt))

    def _loading(self) -> Parts:
        """A CPU maps a checkpoint's files whole while it widens them. A GPU is sent a piece at a time.

        A rank first sets the model up with its embeddings and one layer.
        """
        if self.policy.on_cpu and self.policy.ranks == 1:
            return {"checkpoint": max(2 * model.parameters.total for model in self.models.values())}
        if self.policy.ranks > 1:
            return {"layers in transit": max(model.stand_in(model.dtype) for model in self.models.values())}
        return {"layers in transit": max(4 * model.largest_piece() for model in self.models.values())}

    def _in_transit(self) -> float:
        """While weights are sent or saved: a piece as it is gathered, joined, packed for vLLM, and unpacked there."""
        policy, roles = self.policy, self.cfg.distributed
        if policy.ranks == 1 and self.own_engine != "vllm" and not (roles.collectors or roles.evaluator):
            return 0
        return 4 * policy.compute_dtype.itemsize * (policy.parameters.adapter or policy.largest_piece())

    def _received(self) -> float:
        """A piece as it arrives, as it is packed for vLLM, and as it is unpacked there."""
        policy = self.policy
        return 3 * policy.compute_dtype.itemsize * (policy.parameters.adapter or policy.largest_piece())


def _vllm_parts(vllm: VllmMemory) -> Parts:
    return {
        "vLLM itself": vllm.overhead,
        "vLLM's weights": vllm.weights,
        "sampling pass": vllm.activations,
        "KV cache": vllm.cache,
    }
