"""What a run's config says about its result: the keys that may change it, and how it was measured."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from ding_llm.config import Config
from ding_llm.config.changes import may_change
from ding_llm.config.places import STARTED_IN, absolute, started_in, with_absolute_paths
from ding_llm.config.schema import covers
from ding_llm.scrub import REFERENCE, holds_args

from .lines import parse
from .run import Run

Values: TypeAlias = dict[str, Any]
"""Values by their dotted keys."""

FORKED = "forked_from.json"
"""In the folder of a fork, it names the checkpoint."""
PROBLEM_KEYS = ("path", "split", "subset", "seeds")
"""The keys of `eval`, and of one of its sets, that say which problems are held out."""
# None of these changes the score that a model is expected to get on a problem.
_WITHOUT_EFFECT = (
    *("seed", "out", "resume", "version", "checkpoint", "log", "wandb", "model.device", "lora.save"),
    *("reward_workers", "max_failed_steps", "train.max_nonfinite_steps"),
    *("buffer.path", "buffer.name", "buffer.input_save_path"),
    *("distributed.address", "distributed.timeout_s", "distributed.max_restarts", "distributed.evaluator"),
    *(f"eval.{key}" for key in (*PROBLEM_KEYS, "max_problems", "every", "seed", "greedy", "pass_threshold")),
    "eval.samples_per_prompt",
)
_LENGTH_KEYS = ("train.steps", "data.epochs", "eval.stop_value")
_LOSS_KEYS = (
    *("algorithm.name", "algorithm.loss", "algorithm.loss_args", "algorithm.kl_coef", "algorithm.entropy_coef"),
    *("algorithm.normalizer", "train.balance_coef", "data.train_on", "data.max_tokens"),
)


def values_of(run: Run) -> Values:
    """The run's config, with defaults for the keys that it is too old to have, and one spelling for each path."""
    config, start = run.config, started_in(run.folder) or ""
    for name in ("path", "input_save_path"):  # These are outputs, which may be too large to hash.
        config.get("buffer", {}).pop(name, None)
    out = os.path.realpath(absolute(str(config.get("out", run.folder)), start))
    return _defaults() | _flattened(_spelled_alike(config, with_absolute_paths(config, start), out)) | _fork_of(run)


def with_training(evaluation: Values, training: Values) -> Values:
    """The values of a training run, with those that a later evaluation of its model has set over them."""
    defaults = _defaults()
    own = {key: value for key, value in evaluation.items() if value != defaults.get(key) or key.startswith("eval.")}
    return training | own | {key: training[key] for key in ("model.path", "seed")}


def effective(values: Values) -> Values:
    """The values that may change a result."""
    kept = {key: value for key, value in values.items() if not covers(_WITHOUT_EFFECT, key)}
    sets = [
        {key: value for key, value in entry.items() if value and key not in (*PROBLEM_KEYS, "name")}
        for entry in values["eval.sets"]
    ]
    kept["eval.sets"] = [entry for entry in sets if entry]
    if not values["eval.samples_per_prompt"]:
        kept["eval.temperature"] = 0.0
    return kept


def is_of_speed(key: str) -> bool:
    """Whether the key says only where and how fast a run is computed, or what it writes."""
    return may_change(key) and key not in _LENGTH_KEYS


def problem_source(values: Values) -> Values:
    """Where the held-out problems came from, for runs that did not store the problems themselves."""
    source = {f"eval.{key}": values[f"eval.{key}"] for key in (*PROBLEM_KEYS, "max_problems")}
    source["eval.sets"] = [[entry.get(key) for key in PROBLEM_KEYS] for entry in values["eval.sets"]]
    if not (values["eval.path"] or values["eval.sets"]):
        source["data.path"] = values["data.path"]
    return source


def scoring(values: Values, metric: str) -> Values:
    """The values that give a score its meaning. Scores for which they differ are not on one scale."""
    if metric == "loss":
        reference = ["model.path"] if values["algorithm.name"] == "dpo" else []
        return {key: value for key, value in values.items() if covers([*_LOSS_KEYS, *reference], key)}
    of_tasksets = [entry["reward"] for entry in values["data.tasksets"] if entry.get("reward")]
    top_args = {key.removeprefix("env_args."): values[key] for key in values if key.startswith("env_args.")}
    rewards, envs = set(), set()
    for entry in values["eval.sets"] or [{}]:
        env = entry.get("env") or values["env"]
        default = None if env else next(iter(of_tasksets), "numeric")
        rewards.add(as_text(entry.get("reward") or values["reward"] or default))
        envs.add(as_text([env, entry.get("env_args") if entry.get("env") else top_args]))
    return {"reward": sorted(rewards), "env": sorted(envs)}


def conditions(values: Values, metric: str) -> Values:
    """The values, beside the model, that a score was measured with. One that differs is part of what is compared."""
    if metric == "loss":
        return {"model.path": values["model.path"]}
    found = {}
    for key in ("temperature", "top_p", "top_k", "min_p", "max_new_tokens"):
        own = values[f"eval.{key}"]
        found[key] = values[f"rollout.{key}"] if own is None else own
    if not (values["eval.samples_per_prompt"] and found["temperature"]):
        found |= {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
    return found | {key: values[f"rollout.{key}"] for key in ("stop", "thinking_tokens", "max_turns", "on_truncation")}


def from_variables(values: Values) -> list[str]:
    """The keys for which only the name of a variable is stored. Those among arguments are taken for secrets."""
    keys = [key for key, value in values.items() if isinstance(value, str) and REFERENCE.search(value)]
    return [key for key in keys if not any(map(holds_args, key.split(".")))]


def differing(all_values: Sequence[Values]) -> list[str]:
    """The keys that do not have one value in all."""
    keys = dict.fromkeys(key for values in all_values for key in values)
    return [key for key in keys if any(values.get(key) != all_values[0].get(key) for values in all_values)]


def as_text(value: Any) -> str:
    """A value as it would be typed."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)


def _fork_of(run: Run) -> Values:
    """A fork's config says nothing of its first steps, so its checkpoint is one of its settings."""
    note = run.folder / FORKED
    if not note.is_file():
        return {}
    source = parse(note.read_bytes()) or {}
    return {"forked_from": f"step {source.get('train_iter')} (sha256 {str(source.get('digest'))[:8]})"}


@cache
def _defaults() -> Values:
    return _flattened(Config().model_dump(mode="json"))


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Values:
    values: Values = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            values |= _flattened(value, f"{prefix}{key}.")
        else:
            values[f"{prefix}{key}"] = value
    return values


def _spelled_alike(typed: Any, resolved: Any, out: str) -> Any:
    """`typed` with each path as the current directory sees it. A run's own copy of some data goes by its content."""
    if isinstance(typed, Mapping):
        return {key: _spelled_alike(typed[key], resolved[key], out) for key in typed}
    if isinstance(typed, list):
        return [_spelled_alike(*pair, out) for pair in zip(typed, resolved, strict=True)]
    if not isinstance(resolved, str) or not os.path.isabs(resolved):
        return typed
    path = Path(resolved)
    if os.path.isfile(path) and os.path.isfile(path.with_name(STARTED_IN)):
        with path.open("rb") as file:
            return f"{path.name} (sha256 {hashlib.file_digest(file, 'sha256').hexdigest()[:8]})"
    if path.is_relative_to(out):
        return f"<out>/{path.relative_to(out)}"
    if os.path.exists(re.sub(r":\w+$", "", resolved)):  # Otherwise it is a Hub id, or lies on another machine.
        return resolved.removeprefix(os.path.realpath(".") + os.sep)
    return typed
