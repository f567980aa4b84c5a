"""Reads documents that come as Python values: the items of an iterable, or parsed lines of JSON."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from rowfeed._errors import DataError, printable
from rowfeed._formats.json_lines import BadLine
from rowfeed._formats.values import Misfit, to_array
from rowfeed._jobs.tokenize.spans import BLOCK_BYTES, Batch, Columns, DocumentBlock, TextSource, runs
from rowfeed._runtime.arguments import suggestion
from rowfeed._text.texts import Texts

Place = Callable[[int], str]

# Counted for every item, so that a block of empty documents ends too.
_BYTES_PER_ITEM = 32


def iterable_source(items: Iterable[Any], columns: Columns, can_be_read_again: bool) -> TextSource:
    """Return an iterable's documents. Its first block is read at once, to show the kept columns' types."""
    blocks = _blocks(items, columns)
    first = next(blocks, None)
    unread = [chain([first] if first else [], blocks)]
    columns = with_types_of(first.parse(columns) if first else None, columns)

    def stream() -> Iterator[DocumentBlock]:
        return unread.pop() if unread else _blocks(items, columns)

    return TextSource(
        columns, {"source": "iterable"}, stream=stream, can_be_read_again=can_be_read_again, first_block=first
    )


def with_types_of(batch: Batch | None, columns: Columns) -> Columns:
    if columns.schema is not None:
        return columns
    kinds = [array.type for array in batch.kept] if batch else [pa.string()] * len(columns.keep)
    return replace(columns, schema=pa.schema(zip(columns.keep, kinds, strict=True)))


def to_batch(records: Sequence[Any], columns: Columns, place: Place) -> Batch:
    """Return a batch of dicts, or of the documents themselves."""
    chats = [_chat_of(record, columns) for record in records] if columns.is_chat else []
    values = [] if columns.is_chat else _column(records, columns.text, columns, place)
    for row, value in enumerate(values):
        if not isinstance(value, str | bytes | None):
            raise DataError(
                f"{place(row)} has a value of type {type(value).__name__} where its text should be. "
                f"A document is a string, or a dict with one under {columns.text!r}."
            )
    if columns.skips and columns.keep:
        # A conversation that will be left out need not have the kept columns.
        unread = dict.fromkeys(columns.keep)
        records = [unread if isinstance(chat, str) else record for chat, record in zip(chats, records, strict=True)]
    kept = [_to_arrow(_column(records, name, columns, place), name, columns.schema, place) for name in columns.keep]
    return Batch(Texts.of(value or b"" for value in values), values.count(None), kept, place, chats)


def _chat_of(record: Any, columns: Columns) -> dict[str, Any] | str:
    """Return the columns that make up a record's conversation, or why it has none."""
    if isinstance(record, BadLine):
        return record.reason
    record = record if isinstance(record, Mapping) else {columns.text: record}
    # A row with a prompt and a completion may have a null under "messages", where other rows have messages.
    filled = [name for name, value in record.items() if value is not None]
    if names := columns.document_columns(filled) or columns.document_columns(record):
        return {name: record[name] for name in names}
    return _lacks(columns.text, record, columns)


def _with_chats_as_json(batch: Batch) -> Batch:
    """Turn the user's objects into text, which can be hashed and gives a template nothing but plain values."""
    return replace(batch, texts=Texts.of(map(chat_as_json, batch.chats)), chats=())


def chat_as_json(chat: Any) -> str:
    """Return the JSON of the user's objects, or else of a sentence that says why they have none."""
    try:
        return _TO_JSON(chat)
    except (TypeError, ValueError, RecursionError) as error:
        return _TO_JSON(f"has a conversation that is not plain data: {error}.")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return value.tolist()
    if hasattr(value, "model_dump"):  # Pydantic's models, such as the messages of OpenAI's client
        return value.model_dump()
    if isinstance(value, date):  # some datasets give each message its time
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}")


_TO_JSON = json.JSONEncoder(default=_plain).encode


def missing_column(place: str, name: str, names: Iterable[Any], columns: Columns) -> DataError:
    return DataError(f"{place} {_lacks(name, names, columns)}")


def _lacks(name: str, names: Iterable[Any], columns: Columns) -> str:
    known = [str(each) for each in names]
    argument = "column= (--column)" if name == columns.text else "keep= (--keep)"
    if columns.is_chat and name == columns.text:
        argument += ". Columns 'prompt' and 'completion' are read too"
    return (
        f"has no column {name!r}, only {printable(', '.join(known[:20])) or 'none at all'}."
        f"{suggestion(name, known)} Check {argument}."
    )


def _column(records: Sequence[Any], name: str, columns: Columns, place: Place) -> list[Any]:
    values = []
    for row, record in enumerate(records):
        if type(record) is dict or (not isinstance(record, str) and isinstance(record, Mapping)):
            if name not in record:
                raise missing_column(place(row), name, record, columns)
            values.append(record[name])
        elif name == columns.text:
            values.append(record)
        else:
            raise missing_column(place(row), name, [columns.text], columns)
    return values


def _to_arrow(values: list[Any], name: str, schema: pa.Schema | None, place: Place) -> pa.Array:
    kind = None if schema is None else schema.field(name).type
    try:
        array = to_array(values, kind)
    except Misfit as misfit:
        raise DataError(
            f"{place(misfit.row)} has a value in {name!r} that does not fit the column: {misfit}. The first "
            "documents set a column's type; to set it yourself, give keep= a pyarrow.Schema."
        ) from None
    return array.cast(pa.string()) if kind is None and pa.types.is_null(array.type) else array


def _blocks(items: Iterable[Any], columns: Columns) -> Iterator[DocumentBlock]:
    first = 0

    def copied(item: Any) -> Any:
        # A generator may fill the same dict again, and other columns may be large.
        if isinstance(item, str) or not isinstance(item, Mapping):
            return item
        names = columns.names(item)
        return {name: item[name] for name in names} if all(name in item for name in names) else dict(item)

    def size_of(item: Any) -> int:
        if columns.is_chat:
            return _BYTES_PER_ITEM + _text_length(item)
        values = item.values() if isinstance(item, dict) else [item]
        return _BYTES_PER_ITEM + sum(len(value) for value in values if isinstance(value, str | bytes))

    for run in runs(map(copied, items), size_of, lambda _: BLOCK_BYTES):
        batch = to_batch(run, columns, partial(_item_place, first))
        batch = _with_chats_as_json(batch) if columns.is_chat else batch
        columns, first = with_types_of(batch, columns), first + len(run)
        nbytes = len(batch.texts.data) + _BYTES_PER_ITEM * len(run) + sum(array.nbytes for array in batch.kept)
        yield DocumentBlock(partial(_parsed, batch), nbytes, len(batch.texts.data), _digest(batch))


def _text_length(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_text_length, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else _BYTES_PER_ITEM


def _digest(batch: Batch) -> str:
    digest = hashlib.sha256(batch.texts.offsets.astype("<i8").data)
    digest.update(batch.texts.data.data)
    for array in batch.kept:
        digest.update(ascii(array.to_pylist()).encode())
    return digest.hexdigest()[:16]


def _item_place(first: int, row: int) -> str:
    return f"Item {first + row:,}"


def _parsed(batch: Batch, columns: Columns) -> Batch:
    if not columns.is_chat:
        return batch
    return replace(batch, texts=Texts.of([]), chats=list(map(json.loads, batch.texts.to_strings())))
