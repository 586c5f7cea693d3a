"""Which keys may change when a run resumes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError, suggest
from .schema import Config, all_keys

# They set where a run ends, or where and how fast it is computed, but not what a step means.
_SAFE = """
    train.steps data.epochs eval.every eval.stop_value checkpoint log wandb resume out
    model.device model.fast_path model.kernels model.compile
    train.tokens_per_microbatch train.activation_checkpointing lora.save
    rollout.engine rollout.max_concurrent_samples rollout.max_concurrent_episodes rollout.step_timeout_s vllm
    reward_workers reward_timeout_s max_failed_steps train.max_nonfinite_steps buffer.lease_seconds
    buffer.max_retry_times buffer.max_retry_interval
    distributed.collectors distributed.learners distributed.evaluator distributed.address distributed.timeout_s
    distributed.gpus_per_collector distributed.gpus_per_learner distributed.max_restarts
""".split()  # noqa: SIM905


def flat(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A dumped config by its dotted keys. One that an earlier release did not have gets its default."""
    defaults, values = Config().model_dump(mode="json"), {}
    for key in all_keys():
        own, default = tree, defaults
        for part in key.split("."):
            own, default = own.get(part, default[part]), default[part]
        values[key] = own
    return values


def checked_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Each key that differs between two dumped configs, with the change in words. Raises for one that may not."""
    old, new = flat(before), flat(now)
    for key in (allowed := new["checkpoint.allow_changes"]):
        if not any(_covers(key, each) for each in new):
            raise InputError(f"checkpoint.allow_changes names the unknown key {key!r}. {suggest(key, new)}")
    changes = {key: f"{key} from {old[key]!r} to {new[key]!r}" for key in new if old[key] != new[key]}
    moved = Path(old["out"]).expanduser().resolve() != Path(new["out"]).expanduser().resolve()
    if moved and (new["buffer.path"] or new["buffer.input_save_path"]) and "out" not in allowed:
        raise InputError(
            f"This run began in {old['out']}, and resuming cuts back the store at buffer.path or "
            "buffer.input_save_path, which the original may still need. If it does not, set "
            "checkpoint.allow_changes=[out]."
        )
    if refused := [key for key in changes if not any(_covers(each, key) for each in (*_SAFE, *allowed))]:
        raise InputError(
            f"Resuming would change {'; '.join(changes[key] for key in refused)}. Undo that or choose another `out`. "
            f"If you mean it, set checkpoint.allow_changes=[{','.join(refused)}]."
        )
    return {key: words for key, words in changes.items() if key not in ("resume", "out")}


def _covers(prefix: str, key: str) -> bool:
    return f"{key}.".startswith(f"{prefix}.")
