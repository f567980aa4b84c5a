"""The user's settings for reading CSV and JSON Lines as a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._formats.csv_dialect import QUOTINGS
from rowfeed._formats.text import check_encoding
from rowfeed._runtime.arguments import flag, one_of, whole_number


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    types: Mapping[str, pa.DataType]
    encoding: str | None = None
    # These are for CSV only.
    delimiter: str | None = None
    quoting: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        whole_number("skip_rows", self.skip_rows, minimum=0)
        if self.decimal is not None:
            one_of("decimal", self.decimal, (".", ","))
        if self.quoting is not None:
            one_of("quoting", self.quoting, QUOTINGS)
        if self.header is not None:
            flag("header", self.header)
        delimiter = self.delimiter
        if delimiter is not None and (
            not isinstance(delimiter, str) or len(delimiter.encode()) != 1 or delimiter in '"\r\n'
        ):
            raise ValueError(f"delimiter must be one ASCII character, and no quote or line end, not {delimiter!r}.")
        check_encoding(self.encoding)

    def given(self) -> dict[str, Any]:
        """Return the settings that differ from the default, as JSON."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["types"] = {name: str(kind) for name, kind in self.types.items()}
        return {name: value for name, value in values.items() if value or value is False}


def arrow_types(types: Any) -> dict[str, pa.DataType]:
    if not isinstance(types, Mapping | None):
        raise TypeError(f"types must be a dict from column name to type, not {types!r}.")
    return {name: _arrow_type(name, kind) for name, kind in (types or {}).items()}


def _arrow_type(name: str, kind: Any) -> pa.DataType:
    try:
        if isinstance(kind, pa.DataType):
            return kind
        return pa.type_for_alias(kind) if isinstance(kind, str) else pa.from_numpy_dtype(np.dtype(kind))
    except (ValueError, TypeError, pa.ArrowException):
        raise ValueError(
            f"The type of {name!r} must be an Arrow type or its name, such as 'float32', not {kind!r}."
        ) from None
