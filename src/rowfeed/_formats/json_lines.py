"""Parses a block of JSON Lines. Every job reads the format through this module.

Python's parser decides what is valid. PyArrow's is several times as fast and releases the GIL, but refuses
long lines, NaN and Infinity, so it is only a short cut for ordinary blocks.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from rowfeed._errors import DataError
from rowfeed._formats.blocks import TextBlock

_LARGEST_ARROW_BLOCK = (1 << 31) - 2
_BARE_NAN = re.compile(rb"[:,\[]\s*NaN")
_SPACES = re.compile(r"[ \t]*")
_DECODER = json.JSONDecoder()
_CONSTANTS = {"NaN": None, "Infinity": float("inf"), "-Infinity": float("-inf")}
_NAN_AS_NULL = json.JSONDecoder(parse_constant=_CONSTANTS.get)


def parse_records(block: TextBlock, text_column: str = "text", *, nan_is_null: bool = False) -> list[dict[str, Any]]:
    """Return the block's objects. A line that holds only a string is an object with it under `text_column`."""
    values = _values(block, _NAN_AS_NULL if nan_is_null else _DECODER)
    return [{text_column: value} if isinstance(value, str) else value for _, value in values]


def place_of_record(block: TextBlock, row: int) -> str:
    """Return the file and line of one of the block's records. This is slow, and only for messages."""
    index, _ = next(islice(_values(block, _DECODER), row, None))
    return block.place_of_line(index)


def parse_with_arrow(block: TextBlock, schema: pa.Schema, *, infer_others: bool) -> pa.Table | None:
    """Return the block's columns, or None if it takes `parse_records` to read the block or to name its fault."""
    view = np.frombuffer(block.data, np.uint8)
    if not 0 < len(view) <= _LARGEST_ARROW_BLOCK:
        return None
    # PyArrow before 27 takes a bare NaN for a number, and later ones refuse it.
    if b"NaN" in block.data and _BARE_NAN.search(block.data):
        return None
    starts = view[np.append(0, np.flatnonzero(view[:-1] == ord("\n")) + 1)]
    objects = np.count_nonzero(starts == ord("{"))
    blank = np.count_nonzero((starts == ord("\n")) | (starts == ord("\r")))
    if objects + blank < len(starts) or not objects:
        return None
    others = "infer" if infer_others else "ignore"
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block.data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(view) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
        )
    except pa.ArrowException:
        return None
    # PyArrow does not mind where lines end.
    return table if len(table) == objects else None


def _values(block: TextBlock, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """Yield each record with the index of its line."""
    for index, line in block.filled_lines():
        text = line.decode(errors="surrogateescape").rstrip()
        end = len(text) - len(text.lstrip())
        # Files that lacked a last line end and were joined have two objects on one line.
        while True:
            try:
                value, end = decoder.raw_decode(text, end)
                if end < len(text) and not text.startswith("{", end := _SPACES.match(text, end).end()):  # type: ignore[union-attr]
                    raise json.JSONDecodeError("Extra data", text, end)
            except json.JSONDecodeError as error:
                problem = f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
                raise _fault(block, index, text, problem) from None
            except (ValueError, RecursionError) as error:
                raise _fault(block, index, text, f"cannot be parsed: {error}") from None
            if not isinstance(value, dict | str):
                raise _fault(block, index, text, "holds null" if value is None else f"holds a {type(value).__name__}")
            yield index, value
            if end == len(text):
                break


def _fault(block: TextBlock, index: int, text: str, problem: str) -> DataError:
    advice = "Repair or remove this one."
    if not block.origin and block.line + index == 1 and (text.startswith("[") or text == "{"):
        advice = f"If the file is one JSON document, convert it with: jq -c '{'.' if text == '{' else '.[]'}'"
    return DataError(f"{block.place_of_line(index)} {problem}. JSON Lines has one whole object on each line. {advice}")
