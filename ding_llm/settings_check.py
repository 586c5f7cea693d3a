"""Refuses the settings that a recipe would ignore, lacks, or cannot keep up with."""

from functools import reduce

from .config import Config
from .errors import InputError
from .policies import LLMPolicy
from .policies.losses import POLICY_LOSS_FN
from .policies.presets import max_refills, overlong_buffer_tokens, preset_of


def check_settings(cfg: Config, policy: LLMPolicy, needs_rewards: bool) -> None:
    name, kind, inputs = cfg.algorithm.name, preset_of(cfg).data, policy.inputs
    online, stored = kind == "problems", bool(cfg.data.rollouts_path)
    samples = online and not stored
    shapes = needs_rewards and samples
    modes = {getattr(policy.loss, "loss_agg_mode", None), *map(str, cfg.algorithm.loss_args.values())}
    uses = {
        "reward buffer train.groups_per_batch train.batches_per_step data.rollouts_path": online,
        "data.tasksets data.selector data.feature_keys data.selector_args buffer.max_staleness": samples,
        "data.path data.pipeline": not stored,
        "train.rows_per_batch data.max_tokens data.train_on": not online or "expert_mask" in inputs,
        "algorithm.implicit_kl_coef algorithm.max_refills algorithm.overlong_buffer_tokens": shapes,
        "algorithm.overlong_penalty": shapes and overlong_buffer_tokens(cfg) > 0,
        "algorithm.normalizer": "seq-mean-token-sum-norm" in modes,
        "algorithm.teacher_path": "teacher_logprobs" in inputs,
        "critic": "values" in inputs,
        "data.expert_path algorithm.expert_data_ratio": online and "expert_mask" in inputs,
        "buffer.lease_seconds buffer.wait_for_rewards": cfg.buffer.storage_type == "sql",
        "buffer.capacity_groups": cfg.buffer.storage_type == "queue",
        "buffer.replay": cfg.buffer.replay.enable,
    }
    for key in (key for keys, used in uses.items() if not used for key in keys.split()):
        ours, default = (reduce(getattr, key.split("."), each) for each in (cfg, Config()))
        if ours != default:
            context = f"algorithm.name={name}{' on stored rollouts' if stored else ''}"
            context += f" with a {cfg.buffer.storage_type} buffer" * (online and key.startswith("buffer."))
            fix = (
                "Set buffer.replay.enable=true."
                if key == "buffer.replay"
                else "Unset it, or choose a setup that uses it."
            )
            raise InputError(f"{key} has no effect on {context}. {fix}")

    if "teacher_logprobs" in inputs and cfg.algorithm.teacher_path is None:
        raise InputError(f"algorithm.name={name} needs a teacher. Set algorithm.teacher_path to a Hub id or a folder.")
    if (loss := cfg.algorithm.loss) in POLICY_LOSS_FN and (loss == "dpo") != (kind == "pairs"):
        raise InputError(f"The loss dpo needs pairs, and pairs need it, so algorithm.loss={loss} does not fit {name}.")
    collected = cfg.rollout.prompts_per_step
    collected += (collected - 1) * bool(samples and max_refills(cfg))
    bounded = cfg.buffer.replay.enable or cfg.buffer.max_staleness is not None
    trained = (cfg.train.groups_per_batch or collected) * cfg.train.batches_per_step
    if trained < collected and not bounded:
        raise InputError(
            f"Each step may collect {collected} groups and train on {trained}, so data would pile up and go stale. "
            "Raise train.groups_per_batch or train.batches_per_step."
        )
