"""The memory needs of each model that a config names. No weights are read for them."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from ding_llm.config import Config
from ding_llm.errors import InputError, first_line
from ding_llm.model.config_source import ConfigSource
from ding_llm.model.memory import Footprint, Moments, Parameters, forward_bytes
from ding_llm.model.shapes import Shapes
from ding_llm.model.source import ModelSource

_REWARD_BATCH_SIZE = 16


def footprints(
    cfg: Config,
    source: ModelSource,
    helpers: Collection[str],
    frozen_dtype: str,
    compute_dtype: torch.dtype,
    compiled: bool,
    on_cpu: bool = False,
) -> dict[str, Footprint]:
    """The memory needs of each model, by its role. `helpers` are among `reference`, `teacher` and `critic`."""
    models = {}
    keys = {"teacher": "algorithm.teacher_path", "critic": "critic.path"}
    for role in ("policy", *helpers):
        path = cfg.value_of(keys[role]) if role in keys else None
        role_source = ConfigSource(path, keys[role]) if path else source
        trains = role in ("policy", "critic")
        rank = role_source.adapter_rank or (cfg.lora.rank if trains else None)
        models[role] = Footprint(
            Shapes.of(role_source.config),
            Parameters.of(role_source.config, rank, cfg.lora.target_modules, cfg.model.train_vision),
            "float32" if trains and not rank else role_source.held_dtype(frozen_dtype),
            compute_dtype,
            compiled,
            Moments.of(cfg.train),
            cfg.distributed.learners,
            on_cpu,
            cfg.model.fast_path,
        )
    if models["policy"].parameters.adapter:  # With an adapter, the reference takes no second model.
        models.pop("reference", None)
    return models


class RewardModels(NamedTuple):
    """The bytes of the config's reward models, with a pass of each, in the process that scores."""

    on_device: float = 0
    on_host: float = 0

    @classmethod
    def of(cls, cfg: Config, longest_row: int, on_cpu: bool) -> "RewardModels":
        """One on another GPU than the policy's is not counted."""
        own_gpu = cfg.model.device if ":" in cfg.model.device else "cuda:0"
        on_device = on_host = 0.0
        for path, (device, batch_size) in dict(_reward_models(cfg)).items():
            if on_cpu or device == "cpu":
                on_host += _classifier_bytes(path, batch_size, longest_row, torch.float32)
            elif device in ("auto", "cuda", own_gpu):
                on_device += _classifier_bytes(path, batch_size, longest_row, None)
        return cls(on_device, on_host)


def _reward_models(cfg: Config) -> Iterator[tuple[str, tuple[str, int]]]:
    """The path of each, with its device and batch size."""
    for reward in (cfg.reward, *(entry.reward for entry in (*cfg.data.tasksets, *cfg.eval.sets))):
        for entry in reward if isinstance(reward, list) else []:
            args = entry.args
            if entry.name == "reward_model" and isinstance(args.get("path"), str):
                yield args["path"], (args.get("device", "auto"), int(args.get("batch_size", _REWARD_BATCH_SIZE)))


def _classifier_bytes(path: str, batch_size: int, row: int, dtype: torch.dtype | None) -> float:
    """Without a `dtype`, it is held as it is stored."""
    from transformers import AutoConfig, AutoModelForSequenceClassification

    try:
        config: Any = AutoConfig.from_pretrained(path, trust_remote_code=False)
        with torch.device("meta"):
            module = AutoModelForSequenceClassification.from_config(config)
    except Exception as error:  # The Hub client and transformers each raise their own kinds.
        raise InputError(f"Cannot load the reward model {path}: {first_line(error)}") from error
    dtype, shapes = dtype or config.dtype or torch.float32, Shapes.of(config)
    weights: int = dtype.itemsize * module.num_parameters()
    return weights + forward_bytes(shapes, dtype, batch_size * min(row, shapes.context))
