"""Checks the keys of the model, the stores and the processes."""

import os
from collections.abc import Iterator

from ding_llm.buffer.factory import INPUT_TABLE, experience_buffer, open_log
from ding_llm.buffer.operators import EXPERIENCE_OPERATORS
from ding_llm.buffer.priority import PRIORITY_FUNC
from ding_llm.buffer.stores.sql_client import SQLClient
from ding_llm.cluster.connection import host_and_port
from ding_llm.config import Config
from ding_llm.config.checks import Finding, staleness_findings, vision_findings
from ding_llm.policies.learner.sizes import check_frozen_dtype
from ding_llm.rollout.vllm.settings import check_arguments
from ding_llm.rollout.vllm.weights import why_no_adapter

from .algorithm import is_online, samples
from .attempts import refusal


def model_findings(cfg: Config) -> Iterator[Finding]:
    if not cfg.model.path:
        yield Finding("No model is named. Set model.path to a Hub id or a folder.", "model.path")
    yield from vision_findings(cfg)
    yield from refusal("model.frozen_dtype", check_frozen_dtype, cfg)
    # For an adapter, the model's own check names another fix.
    is_adapter = os.path.exists(os.path.expanduser(f"{cfg.model.path}/adapter_config.json"))
    if (cfg.lora.alpha or cfg.lora.target_modules) and not (cfg.lora.rank or is_adapter):
        text = "lora.alpha and lora.target_modules have no effect while LoRA is off. Set lora.rank."
        yield Finding(text, "lora.rank")
    if uses_vllm(cfg):
        yield from refusal("rollout.engine", check_arguments, cfg, cfg.lora.rank)
        if cfg.lora.rank and (obstacle := why_no_adapter(cfg)):
            yield Finding(obstacle, "rollout.engine")


def store_findings(cfg: Config) -> Iterator[Finding]:
    """The buffer, the operators before it, and the run folder."""
    if cfg.resume and "out" not in cfg.model_fields_set:
        yield Finding("resume=true needs the folder of the run. Set out.", "out")
    if not is_online(cfg):
        return
    buffer, replay = cfg.buffer, cfg.buffer.replay
    if replay.enable and buffer.storage_type == "queue":
        yield from refusal("buffer.replay.priority_fn", PRIORITY_FUNC.get, replay.priority_fn)
        args = replay.priority_fn_args
        yield from refusal("buffer.replay.priority_fn_args", PRIORITY_FUNC.build, replay.priority_fn, args)
    yield from refusal("buffer.storage_type", _open_buffer, cfg.replace({"buffer.path": None, "buffer.name": "any"}))
    yield from refusal("buffer.name", _open_buffer, cfg.replace({"buffer.path": None}))
    yield from refusal("buffer.path", _open_buffer, cfg)
    if buffer.input_save_path:
        yield from refusal("buffer.input_save_path", open_log, buffer.input_save_path, INPUT_TABLE)
    for index, operator in enumerate(buffer.operators):
        yield from refusal(f"buffer.operators.{index}.name", EXPERIENCE_OPERATORS.get, operator.name)
        yield from refusal(f"buffer.operators.{index}.args", EXPERIENCE_OPERATORS.build, operator.name, operator.args)


def _open_buffer(cfg: Config) -> None:
    store = experience_buffer(cfg)
    if isinstance(store, SQLClient):
        store.connect()


def process_findings(cfg: Config) -> Iterator[Finding]:
    if samples(cfg):
        yield from staleness_findings(cfg)
    address = cfg.distributed.address
    if uses_ray(cfg) and address is not None and address not in ("auto", "local"):
        try:
            host_and_port(address)
        except ValueError as error:
            yield Finding(f"Cannot join the Ray cluster at {address}: {error} Check distributed.address.")


def uses_vllm(cfg: Config) -> bool:
    return cfg.rollout.engine == "vllm" and (samples(cfg) or (is_online(cfg) and cfg.evaluates))


def uses_ray(cfg: Config) -> bool:
    roles = cfg.distributed
    return bool(roles.collectors or roles.evaluator or roles.learners > 1)
