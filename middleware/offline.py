"""Loads supervised examples and preference pairs, and mixes examples into online batches."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import ceil
from typing import Any

from ding_llm.buffer.curriculum.task_pipeline import curated_rows, is_configured, is_table
from ding_llm.buffer.stores.sql import table_items
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.config.checks import enforce, expert_source_findings
from ding_llm.data import collate
from ding_llm.data.batch import concatenate
from ding_llm.data.chat.transcript import Transcriber
from ding_llm.data.layouts import Sample, read_examples
from ding_llm.data.loading import to_samples
from ding_llm.data.offline import OfflineDataset, encode_samples
from ding_llm.data.problems import ProblemSource
from ding_llm.data.readers import Rows, read_rows
from ding_llm.errors import InputError
from ding_llm.framework import RLContext, Role
from ding_llm.model.source import model_source
from ding_llm.policies.presets import preset_of

from .fetchers import Cursor, Fetcher
from .held_out import without_held_out


def offline_dataset(cfg: ConfigLike, source: ProblemSource | None = None) -> OfflineDataset:
    """Tokenised pairs for `dpo`, otherwise examples, from any source of rows; by default `data.path`.

    What `eval.*` holds out is left out.
    """
    cfg = load_config(cfg)
    preset = preset_of(cfg)
    pairs = preset.data == "pairs"
    url: Any = cfg.data.path if source is None else source
    if is_table(cfg.data, url):
        if is_configured(cfg.data.pipeline):
            raise InputError(
                "data.pipeline needs text, but this table holds tokens. Unset it, or name the source file."
            )
        _, groups = table_items(url, cfg.data.subset, "dpo" if pairs else "sft")
        return OfflineDataset(groups)
    name, rows = curated_rows(cfg.data, source)
    return _for_training(cfg, to_samples(cfg, name, rows, pairs), preset.all_tokens)


def encode_rows(cfg: Config, name: str, rows: Rows) -> OfflineDataset:
    """Tokenise the rows as `offline_dataset` does, but leave none out. This is for evaluation."""
    preset = preset_of(cfg)
    return _encoded(cfg, to_samples(cfg, name, rows, pairs=preset.data == "pairs"), preset.all_tokens)


def _for_training(cfg: Config, samples: list[Sample], all_tokens: bool) -> OfflineDataset:
    """Tokenise the samples that are not held out."""
    kept = without_held_out(cfg, samples)
    dataset = _encoded(cfg, kept, all_tokens)
    dataset.held_out = len(samples) - len(kept)
    return dataset


def _encoded(cfg: Config, samples: list[Sample], all_tokens: bool) -> OfflineDataset:
    source = model_source(cfg)
    dataset = encode_samples(samples, Transcriber(source.encoder(cfg), source.stop_ids), all_tokens)
    dataset.tokenizer_id = source.tokenizer_id
    return dataset


class expert_mixer(Fetcher):
    """Adds examples to `ctx.train_data` until they are `algorithm.expert_data_ratio` of it, marked by `expert_mask`.

    `dataset` is any source of rows, laid out as for SFT; by default, `data.expert_path`.
    """

    roles = (Role.LEARNER,)
    reads = ("train_data",)
    writes = ("train_data",)

    def __init__(self, cfg: ConfigLike, dataset: ProblemSource | None = None) -> None:
        cfg = load_config(cfg)
        if dataset is None:
            enforce(expert_source_findings(cfg))
            dataset = cfg.data.expert_path
        name, rows = read_rows(dataset, data=cfg.data)
        self._examples = _for_training(cfg, read_examples(cfg.data, name, rows, keys_bind=False), all_tokens=False)
        self.tokenizer_id = self._examples.tokenizer_id
        self._ratio = cfg.algorithm.expert_data_ratio
        self._cursor = Cursor(cfg, len(self._examples))

    def _rows(self) -> Iterable[Any]:
        return self._examples

    def on_held_out(self, evaluator: Any) -> None:
        evaluator.compare_with(self._examples)

    def __call__(self, ctx: RLContext) -> None:
        batch: Mapping[str, Any] | None = ctx.train_data
        if batch is None:
            return
        episodes = len(batch["start"]) - (int(batch["continued"].sum()) if "continued" in batch else 0)
        # The 1e-9 keeps a float's rounding from adding an example.
        count = ceil(episodes * self._ratio / (1 - self._ratio) - 1e-9)
        rows = [
            replace(row, group=number, extras={"expert_mask": True})
            for number in range(count)
            for row in self._examples[self._cursor.take()]
        ]
        if rows:
            ctx.train_data = concatenate(batch, collate(rows, ctx.total_step if "step" in batch else None))
        ctx.info_for_logging |= {
            "expert_rows": len(rows),
            "expert_epoch": self._cursor.position / len(self._examples),
            "dropped_expert_rows": self._examples.dropped,
            "truncated_expert_rows": self._examples.truncated,
            "held_out_expert_rows": self._examples.held_out,
        }
