"""Works out which runs a command asks for, and checks them all. It writes nothing."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ding_llm import recipes
from ding_llm.config import Config, load_config
from ding_llm.config.changes import differences
from ding_llm.config.environment import dumped
from ding_llm.config.places import STORE_KEYS
from ding_llm.errors import InputError
from ding_llm.evaluation import build_evaluator
from ding_llm.framework import OfflineRLContext, OnlineRLContext, task
from ding_llm.preflight import check_config
from ding_llm.runs.settings import is_of_speed
from ding_llm.scrub import HIDDEN
from ding_llm.storage.run_folder import check_unused

from .evaluation import check_same_evaluation, warn_of_other_scoring, with_fixed_sampling
from .fork import Source
from .gpus import gpus_for, visible_gpus
from .jobs import Plan, Request, train
from .processes import Job
from .record import LOG, Record
from .values import Settings, keys_of, secret_error


class _Data(NamedTuple):
    """The fingerprints of a run's data."""

    training: str
    held_out: str | None


def make_plan(request: Request) -> Plan:
    root = Path(request.base.out).expanduser().absolute()
    check_unused(root, ["metrics.jsonl", "checkpoints"], "A sweep needs a folder of its own.")
    earlier = Record.read(root)
    varied = sorted({"seed", *keys_of(request.runs), *(earlier.varied if earlier else ())})
    base = with_fixed_sampling(request.base, earlier.base if earlier else None, varied)
    all_settings = [_own_settings(settings, request, varied) for settings in request.runs]
    source = Source.find(request.fork, root) if request.fork else None
    record = earlier or Record(_stored(base), source.identity if source else None)
    record.varied = varied
    _check_same_start(record, source, root)
    _check_same_base(record.base, _stored(base), set.intersection(*map(set, all_settings)), root)

    configs = _add_runs(record, base, all_settings, root)
    check_same_evaluation({name: run["config"] for name, run in record.runs.items()})
    warn_of_other_scoring(base, varied)
    gpus = visible_gpus()
    jobs = []
    checked: dict[str, _Data] = {}
    for name, cfg in configs.items():
        with _naming_errors(name):
            variant = _identity(record.runs[name]["config"], [key for key in varied if key != "seed"])
            if variant not in checked:  # No check depends on the seed.
                checked[variant] = _check_run(cfg, source)
            _check_same_data(record, name, checked[variant])
            call = partial(train, _with_own_outputs(cfg, root / name, record.id), record.fork)
            jobs.append(Job(name, call, root / name / LOG, gpus_for(cfg, len(gpus), request.gpus_per_run)))
    return Plan(root, record, jobs, gpus)


def _own_settings(settings: Settings, request: Request, varied: Collection[str]) -> Settings:
    """What tells a run from others: also a fixed value of a key that others vary, and last of all its seed."""
    own = {key: value for key, value in request.fixed.items() if key in varied} | settings
    seed = own.pop("seed", request.base.seed)
    return own | {"seed": seed}


def _stored(cfg: Config) -> dict[str, Any]:
    return dumped(cfg, only_secrets=True) | {"started_in": os.getcwd()}


def _check_same_start(record: Record, source: Source | None, root: Path) -> None:
    if record.fork is None and source:
        raise InputError(f"The runs in {root} are no forks. Choose another `out`.")
    if record.fork and (source is None or source.digest != record.fork["digest"]):
        raise InputError(
            f"The runs in {root} are forks of what {record.fork['folder']} held then. "
            "Name that checkpoint with --fork, or choose another `out`."
        )
    record.fork = source.identity if source else None  # The checkpoint may have been moved.


def _check_same_base(before: Mapping[str, Any], now: Mapping[str, Any], overridden: set[str], root: Path) -> None:
    """Refuse a config that differs from the first command's in what a run learns or scores."""
    changes = differences(_without(before, overridden), _without(now, overridden))
    refused = [words for key, words in changes.items() if not is_of_speed(key)]
    if refused:
        raise InputError(
            f"The sweep in {root} began with another config: this changes {'; '.join(refused)}. Undo that, or choose "
            "another `out`. To add runs with a new value, give the key both values: key=old,new."
        )


def _without(config: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    copy = deepcopy(dict(config))
    for key in keys:
        parent_key, _, name = key.rpartition(".")
        parent = _value_at(copy, parent_key) if parent_key else copy
        if isinstance(parent, dict):
            parent.pop(name, None)
        elif _value_at(parent, name) is not None:
            parent[int(name)] = None
    return copy


def _value_at(tree: Any, key: str) -> Any:
    """What a dotted key names in a dumped config, where a number picks an entry of a list; None if it is absent."""
    for part in key.split("."):
        if isinstance(tree, list):
            tree = {str(index): entry for index, entry in enumerate(tree)}
        tree = tree.get(part) if isinstance(tree, dict) else None
    return tree


def _identity(config: Mapping[str, Any], keys: Sequence[str]) -> str:
    return json.dumps([_value_at(config, key) for key in keys], sort_keys=True)


def _add_runs(record: Record, base: Config, all_settings: Sequence[Settings], root: Path) -> dict[str, Config]:
    """Enter the runs that are new, and return each run's config by its name.

    A run is known by its values, however they were spelled. All variants get their first seed before any its second.
    """
    names = {_identity(run["config"], record.varied): name for name, run in record.runs.items()}
    configs = {}
    for settings in all_settings:
        cfg = load_config(base, [settings])
        stored = _stored(cfg)
        for key in settings:
            if HIDDEN in _identity(stored, [key]):
                raise secret_error(key)
        identity = _identity(stored, record.varied)
        if identity not in names:
            name = names[identity] = record.new_name(settings)
            check_unused(root / name, hint="This sweep did not make it.")
            record.runs[name] = {"config": stored, "data": None}
        configs[names[identity]] = cfg
    return dict(sorted(configs.items(), key=lambda item: item[1].seed))


@contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"No run was started, because of {name}: {error}") from None


def _check_run(cfg: Config, source: Source | None) -> _Data:
    """Check the config and build the chain as `ding-llm train` does. That loads the data, but no weights or store."""
    if source:
        source.check_config(cfg)
    check_config(cfg)
    recipe = recipes.build_recipe(cfg)
    recipe.policy.models.check()
    recipe = replace(recipe, cfg=recipe.cfg.replace(dict.fromkeys(STORE_KEYS)))
    with task.start(ctx=OnlineRLContext() if recipe.estimator else OfflineRLContext()):
        held_out = None
        if cfg.evaluates:
            evaluator = build_evaluator(recipe.cfg, recipe.policy)
            task.use(evaluator)
            held_out = evaluator.state_dict()["fingerprint"]
        recipes.use_training_steps(recipe)
    recipe.policy.close()
    data = _Data(recipe.fetcher.state_dict()["fingerprint"], held_out)
    if source:
        source.check_data(recipe.cfg, data.training, data.held_out)
    return data


def _check_same_data(record: Record, name: str, data: _Data) -> None:
    """Refuse data that has changed under the same name, and note that of a new run."""
    is_first = all(run["data"] is None for run in record.runs.values())
    if not is_first and data.held_out != record.held_out:
        raise InputError(
            "Its held-out data is not that of the other runs, so the scores could not be compared. "
            "Name one file for all with eval.path, and leave it as it was."
        )
    others = [key for key in record.varied if key != "seed"]
    variant = _identity(record.runs[name]["config"], others)
    known = (run["data"] for run in record.runs.values() if _identity(run["config"], others) == variant)
    if any(fingerprint not in (None, data.training) for fingerprint in known):
        raise InputError("Its training data has changed since the sweep began. Undo that, or choose another `out`.")
    record.held_out = data.held_out
    record.runs[name]["data"] = data.training


def _with_own_outputs(cfg: Config, folder: Path, sweep_id: str) -> Config:
    """The config as it is trained: with a folder, stores and a W&B name that no other run has."""
    changes: dict[str, Any] = {"out": str(folder), "resume": True}
    for key in STORE_KEYS:
        path = cfg.value_of(key)
        if path is None:
            continue
        if path.startswith("sqlite") or "://" not in path:
            scheme, separator, file = path.rpartition(":///")
            changes[key] = f"{scheme}{separator}{folder / Path(file).name}"
        elif key == "buffer.path":
            changes["buffer.name"] = (
                f"{cfg.buffer.name}_{sweep_id}{hashlib.sha256(folder.name.encode()).hexdigest()[:8]}"
            )
        else:
            raise InputError(f"All runs would write to one table at {key}. Name a .jsonl file, which each run gets.")
    if cfg.wandb.enable:
        changes["wandb.name"] = f"{cfg.wandb.name or os.environ.get('WANDB_NAME') or folder.parent.name}/{folder.name}"
    return cfg.replace(changes)
