"""From scored experiences to a buffer, outside a task loop. In one, `experience_operators` does the same."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ding_llm.buffer.factory import INPUT_TABLE, open_log
from ding_llm.buffer.operators import (
    ExperienceOperator,
    Processed,
    close_operators,
    operator_name,
    pipeline_metrics,
    run_operators,
)
from ding_llm.buffer.stores.store import Store, as_items
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience
from ding_llm.data.episodes import last_rows
from ding_llm.errors import InputError
from ding_llm.policies.advantages import TokenAdvantageFn
from ding_llm.policies.advantages.rows import estimate
from ding_llm.policies.presets import build_advantage

from .access import BufferReader, StoreWriter
from .config import ExperiencePipelineConfig, StorageConfig, buffer_config
from .factory import get_buffer_reader, get_buffer_writer


def get_input_buffers(pipeline_config: ExperiencePipelineConfig) -> dict[str, BufferReader]:
    return {name: get_buffer_reader(config) for name, config in pipeline_config.inputs.items()}


class _AdvantageOperator(ExperienceOperator):
    """An advantage function as a pipeline's last operator."""

    takes_all_rows = True

    def __init__(self, advantage_fn: Callable[..., Any]) -> None:
        self.advantage_fn = advantage_fn
        self.__name__ = operator_name(advantage_fn)

    def process(self, exps: list[Experience]) -> Processed:
        unscored_before = _count_unscored(exps)
        exps, metrics = estimate(self.advantage_fn, exps)
        return exps, metrics | {"unscored_count": unscored_before - _count_unscored(exps)}


def _count_unscored(exps: list[Experience]) -> int:
    return sum(not row.scored for row in last_rows(exps))


class ExperiencePipeline:
    """Saves its input, runs the operators and then the advantage function, and writes what is left.

    A run's config gives all of those. With an `ExperiencePipelineConfig`, the function is `advantage_fn`, if any.
    As in `advantage_estimator`, unscored episodes leave before it; `unscored_count` says how many.
    The output is the store that `get_buffer_reader` finds by name, or else `buffer`, from `experience_buffer`.
    """

    def __init__(
        self,
        config: ConfigLike | ExperiencePipelineConfig,
        advantage_fn: Callable[..., Any] | None = None,
        buffer: Store | None = None,
    ) -> None:
        if not isinstance(config, ExperiencePipelineConfig):
            cfg = load_config(config)
            advantage_fn = advantage_fn or build_advantage(cfg)
            path = cfg.buffer.input_save_path
            config = ExperiencePipelineConfig(
                operators=cfg.buffer.operators, save_input=bool(path), input_save_path=path, output=buffer_config(cfg)
            )
        if config.output is None and buffer is None:
            raise InputError("The pipeline has nowhere to write. Set its output.")
        if config.save_input and not config.input_save_path:
            raise InputError("save_input needs somewhere to save. Set input_save_path, or save_input=False.")
        self.config = config
        self._input_log = open_log(str(config.input_save_path), INPUT_TABLE) if config.save_input else None
        output = config.output or StorageConfig()
        self.output = get_buffer_writer(output) if buffer is None else StoreWriter(output, buffer)
        self.operators: list[Any] = [*ExperienceOperator.create_operators(config.operators)]
        if advantage_fn is not None and not isinstance(advantage_fn, TokenAdvantageFn):
            self.operators.append(_AdvantageOperator(advantage_fn))

    async def prepare(self) -> None:
        await self.output.acquire()

    async def process(self, exps: list[Experience]) -> dict[str, Any]:
        began = time.perf_counter()
        if self._input_log:
            await asyncio.to_thread(self._input_log.offer, as_items(exps))
        exps, metrics = await asyncio.to_thread(run_operators, self.operators, exps)
        processed = time.perf_counter()
        await self.output.write_async(exps)
        ended = time.perf_counter()
        times = {"time/experience_pipeline/write": ended - processed, "time/experience_pipeline/total": ended - began}
        result = pipeline_metrics(metrics | times | {"experience_count": len(exps)})
        if "selector_metric" in metrics:
            result["selector_metric"] = metrics["selector_metric"]
        return result

    async def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(close_operators, self.operators)
            if self._input_log:
                closing.callback(self._input_log.disconnect)
            await self.output.release()
