"""`data.pipeline`: filters, scores and ranks the training rows with Data-Juicer, before a run."""

from collections.abc import Mapping, Sequence
from copy import copy
from statistics import fmean
from typing import Any, NamedTuple

from ding_llm._core.log import logger
from ding_llm.buffer.data_juicer import DataJuicer
from ding_llm.buffer.operators import as_text
from ding_llm.buffer.stores.sql import table_items
from ding_llm.buffer.stores.store import is_database_url
from ding_llm.config.schema import CurationConfig, DataConfig
from ding_llm.data.columns import CONVERSATION_KEYS, PROMPT_KEYS, as_number, columns_of, find_column
from ding_llm.data.images import digests_in
from ding_llm.data.readers import Rows, read_rows
from ding_llm.errors import InputError, one_of

_DEFAULT_WEIGHTS = {"quality": 1.0, "difficulty": -0.7, "usage_frequency": -0.5, "diversity": 0.8}
_HIGHER_IS_BETTER = ("alnum_ratio", "stopwords_ratio", "llm_quality_score")
_LOWER_IS_BETTER = ("char_rep_ratio", "word_rep_ratio", "flagged_words_ratio", "special_char_ratio")


class _Candidate(NamedTuple):
    """A row that the operators have kept, with Data-Juicer's statistics of it."""

    where: str
    row: dict[str, Any]
    stats: dict[str, Any]


def quality_score(stats: Mapping[str, Any]) -> float:
    """The mean of those of a row's statistics that measure quality."""
    scores = [stats[key] for key in _HIGHER_IS_BETTER if stats.get(key) is not None]
    scores += [1 - stats[key] for key in _LOWER_IS_BETTER if stats.get(key) is not None]
    return fmean(scores or [0.0])


def difficulty_score(stats: Mapping[str, Any], perplexity_range: tuple[float, float] = (0, 0)) -> float:
    """The mean of those that measure difficulty. `perplexity_range` is the lowest and highest among all rows."""
    low, high = perplexity_range
    scores = []
    if stats.get("perplexity") is not None:
        scores.append((stats["perplexity"] - low) / (high - low) if high > low else 0.0)
    if stats.get("lang_score") is not None:
        scores.append(1 - stats["lang_score"])
    if stats.get("llm_difficulty_score") is not None:
        scores.append(stats["llm_difficulty_score"])
    return fmean(scores or [0.0])


def is_configured(settings: CurationConfig) -> bool:
    return settings != CurationConfig()


def is_table(data: DataConfig, source: Any) -> bool:
    """Whether the source is a database URL."""
    if not isinstance(source, str) or not is_database_url(source):
        return False
    if data.split:
        raise InputError("A database has no splits. Unset data.split; data.subset names the table.")
    return True


def curated_rows(data: DataConfig, source: Any) -> tuple[str, Rows]:
    """The name and the training rows of `source` or `data.path`, after `data.pipeline`."""
    url: Any = data.path if source is None else source
    if is_table(data, url):
        name, rows = table_items(url, data.subset, None)
    else:
        name, rows = read_rows(source, data=data)
    if is_configured(data.pipeline):
        rows = curate(data.pipeline, name, rows, data.prompt_key)
    return name, rows


def check_priority_weights(settings: CurationConfig) -> None:
    for key in settings.priority_weights:
        one_of("priority weight", key, _DEFAULT_WEIGHTS)


def curate(settings: CurationConfig, name: str, rows: Rows, prompt_key: str | None = None) -> Rows:
    """The rows that the operators keep, as they leave them, each with a `priority`, and the highest first."""
    check_priority_weights(settings)
    if settings.operators or settings.config_path:
        kept = _run_data_juicer(settings, rows, _text_columns(name, rows, settings.target_fields or [prompt_key]))
    else:
        kept = [_Candidate(where, copy(row), {}) for where, row in rows]
    _set_priorities(kept, _DEFAULT_WEIGHTS | settings.priority_weights)
    kept.sort(key=lambda candidate: -candidate.row["priority"])
    best = kept if settings.top_k < 0 else kept[: settings.top_k]
    logger.info("Of %d rows of %s, the operators keep %d and top_k %d.", len(rows), name, len(kept), len(best))
    if not best:
        raise InputError(
            f"The task pipeline leaves none of the {len(rows)} rows of {name}. Loosen its operators or top_k."
        )
    return [(where, row) for where, row, _ in best]


def _text_columns(name: str, rows: Rows, keys: Sequence[str | None]) -> list[str]:
    """The columns that the operators work on. A key of None stands for the prompt's, which is guessed."""
    columns = columns_of(rows)
    found = [find_column(name, columns, "target_fields", key, PROMPT_KEYS + CONVERSATION_KEYS) for key in keys]
    if None in found:
        raise InputError(f"{name}: cannot tell which of {columns} holds the text. Set target_fields.")
    return list(map(str, found))


def _set_priorities(candidates: list[_Candidate], weights: Mapping[str, float]) -> None:
    """Give each row a number in its `priority`. One that has its own keeps it."""
    perplexities = [stats["perplexity"] for _, _, stats in candidates if stats.get("perplexity") is not None]
    perplexity_range = min(perplexities, default=0.0), max(perplexities, default=0.0)
    for where, row, stats in candidates:
        if row.get("priority") in (None, ""):
            uses = as_number(stats.get("consumed_cnt", row.get("consumed_cnt")) or 0, where, "consumed_cnt")
            scores = {
                "quality": quality_score(stats),
                "difficulty": difficulty_score(stats, perplexity_range),
                "usage_frequency": uses,
            }
            row["priority"] = sum(weights[key] * score for key, score in scores.items())
        row["priority"] = as_number(row["priority"], where, "priority")


def _run_data_juicer(settings: CurationConfig, rows: Rows, fields: list[str]) -> list[_Candidate]:
    for where, row in rows:
        for field in fields:
            if not isinstance(row.get(field), str | list):
                raise InputError(f"{where}: {field!r} is {row.get(field)!r:.40}, not text. Check target_fields.")
    editable = all(isinstance(row[field], str) for _, row in rows for field in fields)
    _, first_row = rows[0]
    uniform_keys = [key for key in first_row if _is_uniform(rows, key)]
    columns = [{key: row[key] for key in uniform_keys} for _, row in rows]
    operators = [{operator.name: operator.args} for operator in settings.operators]
    juicer = DataJuicer(operators, settings.config_path, settings.num_process, editable)
    try:
        texts = [{field: as_text(row[field]) for field in fields} for _, row in rows]
        results = juicer.run(texts, columns, [digests_in(row) for _, row in rows])
    finally:
        juicer.close()
    kept = []
    for index, edited, stats in results:
        where, original = rows[index]
        row = copy(original)  # Its class says how its numbers are written.
        if editable:
            row.update(edited)
        kept.append(_Candidate(where, row, stats))
    return kept


def _is_uniform(rows: Rows, key: str) -> bool:
    """Whether a column holds only text or only numbers, as Arrow needs one type for each."""
    values = [row.get(key) for _, row in rows]
    return all(isinstance(value, str) for value in values) or all(isinstance(value, int | float) for value in values)
