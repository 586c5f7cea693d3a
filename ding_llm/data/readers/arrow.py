"""Reads parquet and Arrow files, and the Arrow tables of a `datasets.Dataset`."""

import datetime
import decimal
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from ding_llm.errors import InputError, first_line

from .limits import check_row

BATCH_ROWS = 1024
_TYPES_TO_CONVERT = re.compile("date|time|decimal|duration|arrow.json")
_AS_TEXT = datetime.date | datetime.time | datetime.timedelta | decimal.Decimal


def arrow_batches(raw: IO[bytes], name: str, kind: str) -> Iterator[Any]:
    """The record batches of a file whose `kind` is `parquet` or `arrow`."""
    import pyarrow
    import pyarrow.parquet

    try:
        if kind == "parquet":
            yield from pyarrow.parquet.ParquetFile(raw).iter_batches(BATCH_ROWS)
        else:
            yield from pyarrow.ipc.open_stream(raw)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {name} as {kind}: {first_line(error)} Name a whole {kind} file.") from None


def arrow_rows(batches: Iterable[Any], name: str, skipped: int = 0) -> Iterator[tuple[str, Any]]:
    """Each row's place in words, and its values in JSON's types. `skipped` rows came before the first batch."""
    number = skipped
    for batch in batches:
        to_convert = {field.name: field.type for field in batch.schema if _TYPES_TO_CONVERT.search(str(field.type))}
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            number += 1
            where = f"{name}, row {number}"
            check_row(row, where)
            if to_convert:
                try:
                    row |= {column: _plain(row[column], kind) for column, kind in to_convert.items()}
                except (ValueError, RecursionError):
                    raise InputError(
                        f"{where}: a JSON cell is not valid, or is nested too deeply. Correct it."
                    ) from None
                check_row(row, where)
            yield where, row


def _plain(value: Any, kind: Any) -> Any:
    """Decodes Arrow's JSON type, and makes text of dates and decimals, which no store could hold."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        return {
            key: _plain(item, getattr(kind, "item_type", None) or kind.field(key).type) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value]
    return str(value) if isinstance(value, _AS_TEXT) else value
