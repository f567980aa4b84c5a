"""Parses a block of JSON Lines. Every job reads the format through this module.

PyArrow's parser is not used: it rounds large integers, and refuses long lines, NaN and Infinity. msgspec and orjson
are faster, but refuse NaN and Infinity too, and the invalid UTF-8 that `tokenize` can replace.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from rowfeed._errors import DataError
from rowfeed._formats.blocks import TextBlock

_SPACES = re.compile(r"[ \t]*")
_DECODER = json.JSONDecoder()
_CONSTANTS = {"NaN": None, "Infinity": float("inf"), "-Infinity": float("-inf")}
# pandas writes NaN for a missing value of any type. A null float is NaN again in a batch.
NAN_AS_NULL = json.JSONDecoder(parse_constant=_CONSTANTS.get)
EXACT_FRACTIONS = json.JSONDecoder(parse_constant=_CONSTANTS.get, parse_float=Decimal)


class BadLine(NamedTuple):
    """Stands for a record that could not be parsed."""

    reason: str  # it continues a sentence that starts with the line's place


def parse_records(
    block: TextBlock, text_column: str = "text", decoder: json.JSONDecoder = _DECODER
) -> list[dict[str, Any]]:
    """Return the block's objects. A line that holds only a string is an object with it under `text_column`."""
    records = []
    for index, record in numbered_records(block, text_column, decoder):
        if isinstance(record, BadLine):
            raise DataError(f"{block.place_of_line(index)} {record.reason}")
        records.append(record)
    return records


def place_of_record(block: TextBlock, row: int) -> str:
    """Return the file and line of one of the block's records. This is slow, and only for messages."""
    index, _ = next(islice(numbered_records(block), row, None))
    return block.place_of_line(index)


def numbered_records(
    block: TextBlock, text_column: str = "text", decoder: json.JSONDecoder = _DECODER
) -> Iterator[tuple[int, dict[str, Any] | BadLine]]:
    """Yield each record, or why there is none, with the index of its line."""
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
                yield index, _fault(block, index, text, problem)
                break
            except (ValueError, RecursionError) as error:
                yield index, _fault(block, index, text, f"cannot be parsed: {error}")
                break
            if not isinstance(value, dict | str):
                value = _fault(block, index, text, "holds null" if value is None else f"holds a {type(value).__name__}")
            yield index, {text_column: value} if isinstance(value, str) else value
            if end == len(text):
                break


def _fault(block: TextBlock, index: int, text: str, problem: str) -> BadLine:
    advice = "Repair or remove this one."
    if not block.origin and block.line + index == 1 and (text.startswith("[") or text == "{"):
        advice = f"If the file is one JSON document, convert it with: jq -c '{'.' if text == '{' else '.[]'}'"
    return BadLine(f"{problem}. JSON Lines has one whole object on each line. {advice}")
