"""Gives a batch what its loss needs: other models' log-probs, values, and advantages that depend on them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.language_model import LanguageModel, Row, Runner
from ding_llm.policies.advantages import TokenAdvantageFn
from ding_llm.policies.advantages.rows import JoinedRows
from ding_llm.policies.kl import KL_FN
from ding_llm.policies.masked import select
from ding_llm.policies.presets import build_advantage

from .microbatch import Splitter
from .models import Models
from .objective import Objective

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
    def __init__(self, cfg: Config, models: Models, advantage: TokenAdvantageFn | None) -> None:
        if advantage is not None and not isinstance(advantage, TokenAdvantageFn):
            raise InputError("A policy takes only a TokenAdvantageFn. Pass any other to advantage_estimator.")
        self._cfg, self._models, self._insists = cfg, models, advantage is not None
        chosen = build_advantage(cfg) if advantage is None else advantage
        self.advantage = chosen if isinstance(chosen, TokenAdvantageFn) else None
        settings = cfg.algorithm
        control = {
            "adaptive": bool(settings.kl_penalty_target),
            "target_kl": settings.kl_penalty_target,
            "horizon": settings.kl_penalty_horizon_samples,
        }
        self.penalty = KL_FN.build(settings.kl_penalty_estimator, {"kl_coef": settings.kl_penalty_coef, **control})
        if settings.kl_penalty_target and not settings.kl_penalty_coef:
            raise InputError(
                "algorithm.kl_penalty_target adapts the KL penalty, which is off. Set algorithm.kl_penalty_coef."
            )
        self._check_penalty(self.advantage)

    def __call__(self, data: Mapping[str, Tensor], objective: Objective, version: int, updates: int) -> Prepared:
        """`updates` is how many optimizer steps the batch is for. With none, no advantages are estimated."""
        batch = self._on_device(data, version)
        # The preset's function yields to advantages that the user's own has set.
        advantage = self.advantage if updates and (self._insists or "advantages" not in batch) else None
        if updates:
            self._check_penalty(advantage)
        staleness = None
        if "version" in batch and (sampled := batch["version"][batch["version"] >= 0]).numel():
            staleness = int((version - sampled).abs().max())
        later = {
            "old_logprob",
            "entropy",
            "ref_logprob",
            "teacher_logprobs",
            *(("advantages", "returns") if advantage else ()),
        }
        _require(f"The loss {objective.name}", objective.required - later - {"returns"}, batch)
        splitter = Splitter(batch, self._cfg.train.tokens_per_microbatch, objective.rows_per_unit)
        if staleness != 0 and "sampler_logprob" in batch and not objective.corrects and "old_logprob" not in batch:
            batch["old_logprob"] = batch["sampler_logprob"]
            # Fresh tokens among replayed ones are still weighed from the sampler to the learner.
            if objective.weighs and staleness and (fresh := batch["version"] == version).any():
                # NaN stands for the log-prob of the pass itself, which is the old one if there is only one update.
                learner = splitter.logprobs(self._models.learner) if updates > 1 else torch.nan
                batch["old_logprob"] = torch.where(fresh, learner, batch["sampler_logprob"])
        if "old_logprob" not in batch:
            # Unlike a sampler's, the learner's own log-probs differ from later ones, or from the reference's, by
            # nothing but the weights. Rounding would look like a drift, or like a KL worth penalising.
            corrects = objective.corrects
            reads_it = advantage and staleness != 0 and corrects and "old_logprob" in advantage.inputs
            penalised = advantage and self._cfg.algorithm.kl_penalty_coef
            if (updates > 1 and ("old_logprob" in objective.inputs or objective.weighs)) or reads_it or penalised:
                batch["old_logprob"] = splitter.logprobs(self._models.learner)
            elif updates > 1 and "sampler_logprob" in batch:
                batch["old_logprob"] = batch["sampler_logprob"]
        needs = objective.inputs | (advantage.inputs if advantage else set())
        if "ref_logprob" not in batch or batch["ref_logprob"].isnan().any():
            batch.pop("ref_logprob", None)
            if "ref_logprob" in needs or (advantage and self._cfg.algorithm.kl_penalty_coef):
                with self._models.reference() as reference:
                    batch["ref_logprob"] = splitter.logprobs(reference)
        if "teacher_logprobs" in needs and "teacher_logprobs" not in batch:
            batch["teacher_logprobs"] = splitter.logprobs(_able_to_read(self._models.teacher, batch, "teacher"))

        metrics = self._estimate(batch, advantage, splitter) if advantage else {}
        if "advantages" in batch:
            batch["advantages"] = select(batch["advantages"], own_tokens(batch)).float()
            batch["returns"] = batch.get("returns", batch["advantages"]).float()
            if batch["advantages"].isnan().any():
                raise InputError("Some rows of the batch have no advantages, or NaN. Give every row its advantages.")
        _require(f"The loss {objective.name}", objective.required - later, batch)
        return Prepared(batch, metrics, staleness, bool(advantage and "values" in advantage.inputs))

    def _on_device(self, data: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
        if not hasattr(data, "items") or not {"tokens", "start", "action_mask", "temperature"} <= set(data.keys()):
            raise TypeError(f"A policy trains on a batch from collate(experiences), not on {type(data).__name__}.")
        batch = {name: value.to(self._models.device) for name, value in data.items()}
        batch["temperature"] = batch["temperature"].nan_to_num(self._cfg.rollout.temperature)
        batch.setdefault("step", torch.full_like(batch["start"], version))
        mask = batch["action_mask"] = batch["action_mask"].float()
        for name, value in batch.items():
            if value.shape == mask.shape and value.is_floating_point():
                batch[name] = select(value, mask)
        return batch

    def _estimate(self, batch: dict[str, Tensor], advantage: TokenAdvantageFn, splitter: Splitter) -> dict[str, float]:
        """Add the advantages of the policy's own rows to the batch."""
        needs, mask, metrics = advantage.inputs, batch["action_mask"], {}
        penalised = bool(self._cfg.algorithm.kl_penalty_coef)
        if "values" in needs:
            batch["values"] = self._models.critic.values(batch)
        own = ~batch.get("expert_mask", torch.zeros_like(batch["start"])).bool()
        known = dict(batch)
        if penalised or needs & {"old_logprob", "rollout_logprob"}:
            # On-policy, the sampler's log-probs are the old ones but for rounding, and cost no pass.
            old = batch.get("old_logprob", batch.get("sampler_logprob", mask * torch.nan))
            if old[own].isnan().any():
                old = torch.where(old.isnan(), splitter.logprobs(self._models.learner), old)
            sampler = batch.get("sampler_logprob", old)
            known |= {"old_logprob": old, "rollout_logprob": torch.where(sampler.isnan(), old, sampler)}
        if needs & {"entropy", "necs"}:
            both = splitter.gather(self._models.learner, _vocabulary_figures, 2)
            known |= {"entropy": both[..., 0], "necs": both[..., 1]}
        known = {name: value[own] for name, value in known.items()}
        episodes = JoinedRows(known) if "continued" in known and known["continued"].any() else None
        if episodes:
            known = {name: episodes.join(value) for name, value in known.items()}
        if "token_level_rewards" in needs:
            known["token_level_rewards"] = known["token_level_scores"] = _scores(known)
            if penalised:
                known, control = self.penalty.apply_kl_penalty_to_reward(known)
                metrics = {f"kl_penalty/{name}": value for name, value in control.items()}
                metrics |= {"kl": control["kl"]} if control else {}
        _require(type(advantage).__name__, needs, known)
        result, more = advantage(known)
        for name in {"advantages", "returns", "action_mask", "token_level_rewards"} & result.keys():
            whole = mask.clone() if name == "action_mask" else torch.zeros_like(mask)
            values = episodes.split(result[name]) if episodes else result[name]
            batch[name] = whole.index_put((own,), values.to(mask.dtype))
        return metrics | more

    def _check_penalty(self, advantage: Any) -> None:
        if self._cfg.algorithm.kl_penalty_coef and not (advantage and "token_level_rewards" in advantage.inputs):
            raise InputError(
                "algorithm.kl_penalty_coef would have no effect, as the advantages are not computed from per-token "
                "rewards. Use ppo, reinforceplusplus, rloo or grpo_verl, or else algorithm.kl_coef."
            )


def _require(who: str, names: Collection[str], batch: Mapping[str, Tensor]) -> None:
    for name in sorted(set(names) - batch.keys()):
        fix = _FIXES.get(name, "Rename the argument, or put it in each experience's `extras`.")
        raise InputError(f"{who} needs {name!r}, but the batch has {', '.join(sorted(batch))}. {fix}")


def own_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    mask = batch["action_mask"].bool()
    return mask & ~batch["expert_mask"].bool()[:, None] if "expert_mask" in batch else mask


def _scores(batch: Mapping[str, Tensor]) -> Tensor:
    """Each step's reward on its last token, and the rest of the row's on the last of all; unless the batch has them."""
    mask = batch["action_mask"].bool()
    last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    steps = batch.get("step_rewards", torch.zeros_like(batch["action_mask"]))
    rest = batch["reward"][:, None] - steps.sum(1, keepdim=True)
    scores = batch.get("token_level_scores", steps + select(rest, last))
    if scores.isnan().any():
        raise InputError("Some rows of the batch have no reward. Use advantage_estimator, which takes them out.")
    return scores


def _vocabulary_figures(model: LanguageModel, rows: Sequence[Row]) -> tuple[Tensor]:
    return (model.over_vocabulary(rows, _entropy_and_necs),)


def _entropy_and_necs(logprobs: Tensor) -> Tensor:
    probs = logprobs.exp()
    entropy = -(probs * logprobs).sum(-1)
    return torch.stack([entropy, (probs.square() * (entropy[:, None] + logprobs)).sum(-1)], -1)


def _able_to_read(model: Runner, batch: Mapping[str, Tensor], role: str) -> Runner:
    config, tokens = model.config.get_text_config(), batch["tokens"]
    if tokens.numel() and int(tokens.max()) >= config.vocab_size:
        raise InputError(f"The policy sampled id {int(tokens.max())}, which the {role} lacks. Name one that has it.")
    if tokens.shape[1] > (getattr(config, "max_position_embeddings", None) or tokens.shape[1]):
        raise InputError(
            f"A row of {tokens.shape[1]} tokens is beyond the {role}'s context. Lower rollout.max_new_tokens."
        )
    return model
