"""Gives a batch what its loss needs: other models' log-probs, values, and advantages that depend on them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ding_llm.config import Config
from ding_llm.data.batch import reward_parts_of
from ding_llm.errors import InputError
from ding_llm.model.language_model import LanguageModel, Runner
from ding_llm.model.rows import Row
from ding_llm.policies.advantages import TokenAdvantageFn
from ding_llm.policies.kl import KL_FN, KLFn
from ding_llm.policies.masked import select
from ding_llm.policies.presets import build_advantage

from .joined_rows import FOR_MODELS, JoinedRows, has_split_episodes
from .microbatch import Splitter
from .models import Models
from .objective import Objective

# The fields that the learner adds to any batch that needs them.
_PROVIDED = {"old_logprob", "entropy", "ref_logprob", "teacher_logprobs"}
# What to do about a missing field.
_FIXES = {
    "advantages": "Use advantage_estimator before data_pusher.",
    "expert_mask": "Use expert_mixer before the trainer.",
    "reward_baselines": "Use greedy_baseline after reward_mapper; a buffer stores its result, a run folder does not.",
    "values": "Only an advantage function gets the critic's values.",
}


class Prepared(NamedTuple):
    batch: dict[str, Tensor]
    metrics: dict[str, float]
    staleness: int | None
    """How many versions the oldest token is behind, if that is known."""
    trains_critic: bool


class Preparer:
    """Holds the policy's advantage function, if it has one that works on padded batches, and the KL penalty."""

    def __init__(self, cfg: Config, models: Models, advantage_fn: TokenAdvantageFn | None) -> None:
        if advantage_fn is not None and not isinstance(advantage_fn, TokenAdvantageFn):
            raise InputError(
                "A policy takes only a TokenAdvantageFn: an instance of your subclass of it. "
                "Pass any other to advantage_estimator."
            )
        self._cfg = cfg
        self._models = models
        self._was_given_advantage_fn = advantage_fn is not None
        chosen = build_advantage(cfg) if advantage_fn is None else advantage_fn
        self.advantage_fn = chosen if isinstance(chosen, TokenAdvantageFn) else None
        self.kl_penalty = _build_kl_penalty(cfg)
        self._check_kl_penalty(self.advantage_fn)

    def prepare(self, data: Mapping[str, Tensor], objective: Objective, version: int, updates: int) -> Prepared:
        """`updates` is how many optimizer steps the batch is for. With none, no advantages are estimated."""
        batch = self._on_device(data, version)
        advantage_fn = self._advantage_fn_for(batch) if updates else None
        provided = _PROVIDED | {"advantages", "returns"} if advantage_fn else _PROVIDED
        # Before any pass, so that a misnamed argument costs no time.
        _require(f"The loss {objective.name}", objective.required - provided - {"returns"}, batch)

        splitter = Splitter(batch, rows_per_unit=objective.rows_per_unit)
        staleness = _staleness(batch, version)
        if "old_logprob" not in batch:
            old_logprob = self._old_logprob(batch, splitter, objective, advantage_fn, version, staleness, updates)
            if old_logprob is not None:
                batch["old_logprob"] = old_logprob
        self._add_helper_logprobs(batch, splitter, objective, advantage_fn)

        metrics = self._add_advantages(batch, splitter, advantage_fn) if advantage_fn else {}
        if "advantages" in batch:
            batch["advantages"] = select(batch["advantages"], own_tokens(batch)).float()
            batch["returns"] = batch.get("returns", batch["advantages"]).float()
            if batch["advantages"].isnan().any():
                raise InputError("Some rows of the batch have no advantages, or NaN. Give every row its advantages.")
        _require(f"The loss {objective.name}", objective.required - provided, batch)
        trains_critic = advantage_fn is not None and "values" in advantage_fn.inputs
        return Prepared(batch, metrics, staleness, trains_critic)

    def _on_device(self, data: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
        if not hasattr(data, "items") or not {"tokens", "start", "action_mask", "temperature"} <= set(data.keys()):
            raise TypeError(f"A policy trains on a batch from collate(experiences), not on {type(data).__name__}.")
        if data["tokens"].numel():
            self._models.check_token_id(int(data["tokens"].max()))
        batch = {name: value.to(self._models.device) for name, value in data.items()}
        batch["temperature"] = batch["temperature"].nan_to_num(self._cfg.rollout.temperature)
        batch.setdefault("step", torch.full_like(batch["start"], version))
        mask = batch["action_mask"].float()
        batch["action_mask"] = mask
        for name, value in batch.items():
            if value.shape == mask.shape and value.is_floating_point():
                batch[name] = select(value, mask)
        return batch

    def _advantage_fn_for(self, batch: Mapping[str, Tensor]) -> TokenAdvantageFn | None:
        """The function to call on this batch. The preset's yields to advantages that the batch has already."""
        advantage_fn = self.advantage_fn if self._was_given_advantage_fn or "advantages" not in batch else None
        self._check_kl_penalty(advantage_fn)
        return advantage_fn

    def _old_logprob(
        self,
        batch: Mapping[str, Tensor],
        splitter: Splitter,
        objective: Objective,
        advantage_fn: TokenAdvantageFn | None,
        version: int,
        staleness: int | None,
        updates: int,
    ) -> Tensor | None:
        """The log-probs that ratios start from. None, or NaN at a token, stands for those of the training pass itself.

        With one update those are the old ones, and cost no pass of their own.
        """
        may_be_stale = staleness != 0
        sampler_logprob = batch.get("sampler_logprob")
        if may_be_stale and sampler_logprob is not None and not objective.corrects_staleness:
            # Stale tokens start from the sampler's. Fresh ones among them are still weighed to the learner's.
            if not (objective.uses_importance_weights and staleness):
                return sampler_logprob
            fresh = batch["version"] == version
            if not fresh.any():
                return sampler_logprob
            learner_logprob = splitter.logprobs(self._models.learner) if updates > 1 else torch.nan
            return torch.where(fresh, learner_logprob, sampler_logprob)

        # Unlike a sampler's, the learner's own log-probs differ from later ones, or from the reference's, by nothing
        # but the weights. Rounding would look like a change of policy, or like a KL worth penalising.
        needs_pass = updates > 1 and ("old_logprob" in objective.inputs or objective.uses_importance_weights)
        if advantage_fn is not None:
            reads_corrected = may_be_stale and objective.corrects_staleness and "old_logprob" in advantage_fn.inputs
            needs_pass = needs_pass or reads_corrected or bool(self._cfg.algorithm.kl_penalty_coef)
        if needs_pass:
            return splitter.logprobs(self._models.learner)
        return sampler_logprob if updates > 1 else None

    def _add_helper_logprobs(
        self, batch: dict[str, Tensor], splitter: Splitter, objective: Objective, advantage_fn: TokenAdvantageFn | None
    ) -> None:
        """Add the reference's and the teacher's log-probs, where they are needed and the batch lacks them."""
        needed = set(objective.inputs)
        if advantage_fn is not None:
            needed |= advantage_fn.inputs
            if self._cfg.algorithm.kl_penalty_coef:
                needed.add("ref_logprob")
        if "ref_logprob" in batch and batch["ref_logprob"].isnan().any():  # Only some rows have them.
            del batch["ref_logprob"]
        if "ref_logprob" in needed and "ref_logprob" not in batch:
            with self._models.reference() as reference:
                batch["ref_logprob"] = splitter.logprobs(reference)
        if "teacher_logprobs" in needed and "teacher_logprobs" not in batch:
            if self._cfg.algorithm.teacher_hint:
                raise InputError("The batch was not scored with its hints. Use hinted_teacher before data_pusher.")
            teacher = self._models.teacher
            check_teacher_can_read(teacher, batch)
            batch["teacher_logprobs"] = splitter.logprobs(teacher)

    def _add_advantages(
        self, batch: dict[str, Tensor], splitter: Splitter, advantage_fn: TokenAdvantageFn
    ) -> dict[str, float]:
        """Add the advantages of the policy's own rows to the batch. Returns the metrics."""
        needed = advantage_fn.inputs
        if "values" in needed:
            batch["values"] = self._models.critic.values(batch)
        own_rows = ~batch.get("expert_mask", torch.zeros_like(batch["start"])).bool()
        fields = batch | self._learner_inputs(batch, splitter, needed, own_rows)
        inputs: dict[str, Any] = {name: value[own_rows] for name, value in fields.items() if name not in FOR_MODELS}
        episodes = JoinedRows(inputs) if has_split_episodes(inputs) else None
        if episodes:
            inputs = episodes.join_batch(inputs)

        metrics = {}
        if "reward_parts" in needed:
            inputs["reward_parts"] = reward_parts_of(inputs)
        if needed & {"token_level_rewards", "token_level_scores"}:
            inputs["token_level_rewards"] = inputs["token_level_scores"] = _token_level_scores(inputs)
            if self._cfg.algorithm.kl_penalty_coef:
                inputs, penalty_metrics = self.kl_penalty.apply_kl_penalty_to_reward(inputs)
                metrics = {f"kl_penalty/{name}": value for name, value in penalty_metrics.items()}
                if penalty_metrics:
                    metrics["kl"] = penalty_metrics["kl"]
        _require(type(advantage_fn).__name__, advantage_fn.required, inputs)
        outputs, advantage_metrics = advantage_fn(inputs)

        mask = batch["action_mask"]
        for name in {"advantages", "returns", "action_mask", "token_level_rewards"} & outputs.keys():
            all_rows = mask.clone() if name == "action_mask" else torch.zeros_like(mask)
            values = episodes.split(outputs[name]) if episodes else outputs[name]
            batch[name] = all_rows.index_put((own_rows,), values.to(mask.dtype))
        return metrics | advantage_metrics

    def _learner_inputs(
        self, batch: Mapping[str, Tensor], splitter: Splitter, needed: set[str], own_rows: Tensor
    ) -> dict[str, Tensor]:
        """The inputs of an advantage function that may take a pass through the learner."""
        inputs = {}
        if self._cfg.algorithm.kl_penalty_coef or needed & {"old_logprob", "rollout_logprob"}:
            # On-policy, the sampler's log-probs are the old ones but for rounding, and cost no pass.
            old = batch.get("old_logprob", batch.get("sampler_logprob", batch["action_mask"] * torch.nan))
            if old[own_rows].isnan().any():
                old = torch.where(old.isnan(), splitter.logprobs(self._models.learner), old)
            sampler = batch.get("sampler_logprob", old)
            inputs["old_logprob"] = old
            inputs["rollout_logprob"] = torch.where(sampler.isnan(), old, sampler)
        if needed & {"entropy", "necs"}:
            statistics = splitter.gather(self._models.learner, _vocabulary_statistics, 2)
            inputs["entropy"], inputs["necs"] = statistics.unbind(-1)
        return inputs

    def _check_kl_penalty(self, advantage_fn: TokenAdvantageFn | None) -> None:
        if self._cfg.algorithm.kl_penalty_coef and not (advantage_fn and "token_level_rewards" in advantage_fn.inputs):
            raise InputError(
                "algorithm.kl_penalty_coef would have no effect, as the advantages are not computed from per-token "
                "rewards. Use ppo, reinforceplusplus, rloo or grpo_verl, or else algorithm.kl_coef."
            )


def _build_kl_penalty(cfg: Config) -> KLFn:
    settings = cfg.algorithm
    arguments = {
        "kl_coef": settings.kl_penalty_coef,
        "adaptive": bool(settings.kl_penalty_target),
        "target_kl": settings.kl_penalty_target,
        "horizon": settings.kl_penalty_horizon_samples,
    }
    penalty: KLFn = KL_FN.build(settings.kl_penalty_estimator, arguments)
    if settings.kl_penalty_target and not settings.kl_penalty_coef:
        raise InputError(
            "algorithm.kl_penalty_target adapts the KL penalty, which is off. Set algorithm.kl_penalty_coef."
        )
    return penalty


def _staleness(batch: Mapping[str, Tensor], version: int) -> int | None:
    if "version" not in batch:
        return None
    versions = batch["version"][batch["version"] >= 0]
    return int((version - versions).abs().max()) if versions.numel() else None


def _require(who: str, names: Collection[str], batch: Mapping[str, Tensor]) -> None:
    if missing := set(names) - batch.keys():
        name = min(missing)
        fix = _FIXES.get(name, "Rename the argument, or put it in each experience's `extras`.")
        raise InputError(f"{who} needs {name!r}, but the batch has {', '.join(sorted(batch))}. {fix}")


def own_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """The mask of the action tokens, without those of an expert's rows."""
    mask = batch["action_mask"].bool()
    return mask & ~batch["expert_mask"].bool()[:, None] if "expert_mask" in batch else mask


def _token_level_scores(batch: Mapping[str, Tensor]) -> Tensor:
    """Each step's reward on its last token, and the rest of the row's on the last of all; unless the batch has them."""
    mask = batch["action_mask"].bool()
    last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    steps = batch.get("step_rewards", torch.zeros_like(batch["action_mask"]))
    rest = batch["reward"][:, None] - steps.sum(1, keepdim=True)
    scores = batch.get("token_level_scores", steps + select(rest, last))
    if scores.isnan().any():
        raise InputError("Some rows of the batch have no reward. Use advantage_estimator, which takes them out.")
    return scores


def _vocabulary_statistics(model: LanguageModel, rows: Sequence[Row]) -> tuple[Tensor]:
    return (model.over_vocabulary(rows, _entropy_and_necs),)


def _entropy_and_necs(logprobs: Tensor) -> Tensor:
    """The entropy H, and ClipV's `necs`: the expectation of p (H + log p) over the vocabulary."""
    probs = logprobs.exp()
    entropy = -(probs * logprobs).sum(-1)
    return torch.stack([entropy, (probs.square() * (entropy[:, None] + logprobs)).sum(-1)], -1)


def check_teacher_can_read(teacher: Runner, batch: Mapping[str, Tensor]) -> None:
    config = teacher.config.get_text_config()
    tokens = batch["tokens"]
    for ids in (tokens, batch.get("kept_ids", tokens)):
        if ids.numel() and int(ids.max()) >= config.vocab_size:
            raise InputError(f"The policy sampled id {int(ids.max())}, which the teacher lacks. Name one that has it.")
    if tokens.shape[1] > (getattr(config, "max_position_embeddings", None) or tokens.shape[1]):
        raise InputError(
            f"A row of {tokens.shape[1]} tokens is beyond the teacher's context. Lower rollout.max_new_tokens."
        )
