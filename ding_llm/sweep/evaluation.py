"""Sees to it that all runs of a sweep are evaluated alike."""

from collections.abc import Collection, Mapping
from typing import Any

from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.config.changes import flat
from ding_llm.config.schema import covers
from ding_llm.errors import InputError
from ding_llm.policies.presets import preset_of

FOLLOWERS = ("max_new_tokens", "temperature", "top_p", "top_k", "min_p")
"""The keys of `eval` that follow those of `rollout` while they are unset."""
_OWN_SCORING = (
    "Give the held-out set its own reward or environment, as in eval.sets='[{path: test.jsonl, reward: numeric}]'."
)


def with_fixed_sampling(base: Config, earlier: Mapping[str, Any] | None, varied: Collection[str]) -> Config:
    """The config with the evaluation's sampling spelled out, so that it follows no run's own `rollout` keys.

    `earlier` is the dumped config of the sweep's first command, whose value stays for a key that is `varied`.
    """
    if not base.evaluates or preset_of(base).data != "problems":
        return base
    changes = {}
    for name in FOLLOWERS if base.eval.samples_per_prompt else ["max_new_tokens"]:
        if getattr(base.eval, name) is None:
            is_kept = earlier and f"rollout.{name}" in varied
            changes[f"eval.{name}"] = earlier["eval"][name] if earlier and is_kept else getattr(base.rollout, name)
    return base.replace(changes)


def check_same_evaluation(configs: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse runs, given as dumped configs by their names, whose held-out scores would mean different things."""
    (first_name, first), *others = [(name, evaluation_settings(config)) for name, config in configs.items()]
    for name, settings in others:
        for key in first | settings:
            if first.get(key) != settings.get(key):
                advice = f"Give {key} one value." if covers(["eval"], key) else _OWN_SCORING
                raise InputError(
                    f"{first_name} and {name} would be evaluated with another {key}, so their scores could not be "
                    f"compared. {advice}"
                )


def warn_of_other_scoring(base: Config, varied: Collection[str]) -> None:
    """Name the varied keys that change a score's meaning, and that an evaluation cannot set for itself."""
    if not base.evaluates:
        logger.warning("The runs will have no held-out score to compare. Set eval.path or eval.split.")
        return
    scoring = ["rollout.on_truncation"] if preset_of(base).data == "problems" else ["algorithm"]
    if keys := [key for key in varied if covers(scoring, key)]:
        logger.warning(
            "%s also changes how the held-out data is scored, so the scores differ by that.", ", ".join(keys)
        )


def evaluation_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """What of a dumped config decides the held-out problems, their sampling and their reward."""
    values = flat(config)
    if not any(values[key] for key in ("eval.path", "eval.split", "eval.sets", "eval.seeds")):
        return {}
    keys = [key for key in values if covers(["eval"], key) and key not in ("eval.every", "eval.stop_value")]
    settings = {key: values[key] for key in keys}
    entries = values["eval.sets"] or [{}]
    if not all(entry.get("reward") for entry in entries):
        of_tasksets = {repr(taskset["reward"]) for taskset in values["data.tasksets"] if taskset["reward"]}
        settings["reward"] = values["reward"] or of_tasksets
    if not all(entry.get("env") for entry in entries):
        settings |= {"env": values["env"], "env_args": values["env_args"]}
        settings["workflows"] = {name: (own["env"], own["env_args"]) for name, own in values["workflows"].items()}
    return settings
