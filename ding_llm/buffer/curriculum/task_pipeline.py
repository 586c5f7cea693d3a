"""Filters, scores and ranks problems with Data-Juicer, before training."""

import json
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from statistics import fmean
from typing import Any

from ding_llm._core.log import logger
from ding_llm.buffer.config import StorageConfig, TaskPipelineConfig
from ding_llm.buffer.data_juicer import DataJuicer
from ding_llm.buffer.operators import as_text
from ding_llm.buffer.stores.sql import table_items
from ding_llm.buffer.stores.store import is_database_url
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.config.schema import CurationConfig, DataConfig
from ding_llm.data.columns import CONVERSATION_KEYS, PROMPT_KEYS, as_number, columns_of, find_column
from ding_llm.data.problems import configured_rows
from ding_llm.data.readers.sources import Rows, read_rows
from ding_llm.errors import InputError, first_line, one_of
from ding_llm.storage.run_folder import to_json

_WEIGHTS = {"quality": 1.0, "difficulty": -0.7, "usage_frequency": -0.5, "diversity": 0.8}
_GOOD = ("alnum_ratio", "stopwords_ratio", "llm_quality_score")
_BAD = ("char_rep_ratio", "word_rep_ratio", "flagged_words_ratio", "special_char_ratio")


def quality_score(stats: Mapping[str, Any]) -> float:
    scores = [stats[key] if key in _GOOD else 1 - stats[key] for key in _GOOD + _BAD if stats.get(key) is not None]
    return fmean(scores or [0.0])


def difficulty_score(stats: Mapping[str, Any], perplexity_range: tuple[float, float] = (0, 0)) -> float:
    """`perplexity_range` is the lowest and highest perplexity among all rows."""
    low, high = perplexity_range
    scaled = {
        "perplexity": lambda value: (value - low) / (high - low) if high > low else 0.0,
        "lang_score": lambda value: 1 - value,
        "llm_difficulty_score": lambda value: value,
    }
    return fmean([scale(stats[key]) for key, scale in scaled.items() if stats.get(key) is not None] or [0.0])


def is_configured(settings: CurationConfig) -> bool:
    return settings != CurationConfig()


def is_table(data: DataConfig, source: Any) -> bool:
    if (found := isinstance(source, str) and is_database_url(source)) and data.split:
        raise InputError("A database has no splits. Unset data.split; data.subset names the table.")
    return found


def curated_rows(data: DataConfig, source: Any) -> tuple[str, Rows]:
    """The training rows of `source` or `data.path`, after `data.pipeline`."""
    url: Any = data.path if source is None else source
    name, rows = table_items(url, data.subset, None) if is_table(data, url) else configured_rows(data, source)
    return name, curate(data.pipeline, name, rows, data.prompt_key) if is_configured(data.pipeline) else rows


def curate(settings: CurationConfig, name: str, rows: Rows, prompt_key: str | None = None) -> Rows:
    """The rows that the operators keep, as they leave them, each with a `priority`, and the highest first."""
    columns = columns_of(rows)
    weights = _WEIGHTS | {
        one_of("priority weight", key, _WEIGHTS): value for key, value in settings.priority_weights.items()
    }
    kept: list[tuple[str, dict[str, Any], dict[str, Any]]] = [(where, copy(row), {}) for where, row in rows]
    if settings.operators or settings.config_path:
        named: Sequence[str | None] = settings.target_fields or [prompt_key]
        fields = [find_column(name, columns, "target_fields", each, PROMPT_KEYS + CONVERSATION_KEYS) for each in named]
        if None in fields:
            raise InputError(f"{name}: cannot tell which of {columns} holds the text. Set target_fields.")
        kept = _juiced(settings, rows, list(map(str, fields)))
    perplexities = [stats["perplexity"] for _, _, stats in kept if stats.get("perplexity") is not None] or [0.0]
    span = min(perplexities), max(perplexities)
    for where, row, stats in kept:
        if row.get("priority") in (None, ""):
            uses = as_number(stats.get("consumed_cnt", row.get("consumed_cnt")) or 0, where, "consumed_cnt")
            scores = {
                "quality": quality_score(stats),
                "difficulty": difficulty_score(stats, span),
                "usage_frequency": uses,
            }
            row["priority"] = sum(weights[key] * score for key, score in scores.items())
        row["priority"] = as_number(row["priority"], where, "priority")
    ranked = sorted(((where, row) for where, row, _ in kept), key=lambda pair: -pair[1]["priority"])
    ranked = ranked if settings.top_k < 0 else ranked[: settings.top_k]
    logger.info("Of %d rows of %s, the operators keep %d and top_k %d.", len(rows), name, len(kept), len(ranked))
    if not ranked:
        raise InputError(
            f"The task pipeline leaves none of the {len(rows)} rows of {name}. Loosen its operators or top_k."
        )
    return ranked


def _juiced(
    settings: CurationConfig, rows: Rows, fields: list[str]
) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    for where, row in rows:
        for field in fields:
            if not isinstance(row.get(field), str | list):
                raise InputError(f"{where}: {field!r} is {row.get(field)!r:.40}, not text. Check target_fields.")
    editable = all(isinstance(row[field], str) for _, row in rows for field in fields)
    # Arrow needs one type for each column.
    simple = [
        key
        for key in rows[0][1]
        if any(all(isinstance(row.get(key), kind) for _, row in rows) for kind in (str, int | float))
    ]
    columns = [{key: row[key] for key in simple} for _, row in rows]
    operators = [{each.name: each.args} for each in settings.operators]
    juicer = DataJuicer(operators, settings.config_path, settings.num_process, editable)
    try:
        results = juicer.run([{field: as_text(row[field]) for field in fields} for _, row in rows], columns)
    finally:
        juicer.close()
    edited = []
    for at, texts, stats in results:
        where, row = rows[at][0], copy(rows[at][1])  # Its class says how its numbers are written.
        row.update(texts if editable else {})
        edited.append((where, row, stats))
    return edited


class TaskPipeline:
    """Writes the curated rows of its inputs to `output.jsonl`. For a run's config: `data.path` to `<out>/tasks`."""

    def __init__(self, config: ConfigLike | TaskPipelineConfig) -> None:
        self._cfg: Config | None = None
        if not isinstance(config, TaskPipelineConfig):
            self._cfg = cfg = load_config(config)
            config = TaskPipelineConfig(**cfg.data.pipeline.model_dump(), output=StorageConfig(path=f"{cfg.out}/tasks"))
        self.config = config
        self._output = Path(self.convert_pipeline_config(config)["output_dir"]).expanduser() / "output.jsonl"
        if self._output.exists():
            raise InputError(f"{self._output} exists already. Choose another output, or remove it.")
        if not config.inputs and self._cfg is None:
            raise InputError("The task pipeline has nothing to read. Set its inputs.")

    @staticmethod
    def convert_pipeline_config(config: TaskPipelineConfig) -> dict[str, Any]:
        if config.output is None or not config.output.path:
            raise InputError("The task pipeline has nowhere to write. Set the path of its output.")
        same = config.model_dump(include={"config_path", "inputs", "target_fields", "priority_weights", "top_k"})
        operators = [{each.name: each.args} for each in config.operators]
        return {
            "pipeline_type": "task",
            "operators": operators,
            "np": config.num_process,
            "output_dir": config.output.path,
        } | same

    def process(self) -> dict[str, int]:
        if self._cfg is None:
            parts = [read_rows(each, columns=self.config.target_fields) for each in self.config.inputs]
            rows = curate(self.config, ", ".join(self.config.inputs), [row for _, part in parts for row in part])
        else:
            rows = curate(self.config, *configured_rows(self._cfg.data, None), self._cfg.data.prompt_key)
        self._output.parent.mkdir(parents=True, exist_ok=True)
        partial = self._output.with_name(".output.partial")
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(to_json(row)) + "\n" for _, row in rows)
        partial.replace(self._output)
        return {"sample_num": len(rows)}

    def close(self) -> None:
        """Remove what a failed `process` left. Data-Juicer itself ends with each call."""
        self._output.with_name(".output.partial").unlink(missing_ok=True)


def check_and_run_task_pipeline(config: ConfigLike | TaskPipelineConfig) -> dict[str, int]:
    """Run the config's task pipeline, if it has one."""
    if not isinstance(config, TaskPipelineConfig) and not is_configured(load_config(config).data.pipeline):
        return {}
    pipeline = TaskPipeline(config)
    try:
        return pipeline.process()
    except Exception as error:
        raise RuntimeError(f"The task pipeline failed: {first_line(error)}") from error
    finally:
        pipeline.close()
