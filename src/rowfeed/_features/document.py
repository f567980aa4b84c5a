"""The JSON that `Features` are stored as. Reading it calls only the constructors of specs and of Arrow's types."""

import base64
import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from rowfeed._columns import media_specs, specs
from rowfeed._columns.fitted import Fitted
from rowfeed._errors import DataError, printable
from rowfeed._parquet import types
from rowfeed._parquet.bfloat16 import name_of
from rowfeed._text.definition import Definition
from rowfeed._text.tokenizer import Tokenizer

FORMAT, VERSION = "rowfeed.features", 1
_SPECS = {
    name: kind
    for name, kind in (vars(specs) | vars(media_specs)).items()
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and issubclass(kind, specs.Spec)
}
_TYPES_OF_ARGUMENTS = ("timestamp", "decimal32", "decimal64", "decimal128", "decimal256", "binary")


def to_text(fitted: Fitted) -> str:
    # Lists keep their order through tools that sort an object's keys.
    document = {
        "format": FORMAT,
        "version": VERSION,
        "columns": [[key, encoded(spec)] for key, spec in fitted.items()],
        "schema": _encoded_type(pa.struct(fitted.schema))["struct"],
        "findings": fitted.findings,
        "by": fitted.by,
    }
    return json.dumps(document, allow_nan=False) + "\n"


def from_text(text: str | bytes, name: str) -> Fitted:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(name, error) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DataError(f"{name} was not written by Features.save.")
    if document.get("version") != VERSION:
        raise DataError(f"{name} has version {document.get('version')!r}, and not {VERSION}. Upgrade rowfeed.")
    try:
        columns = {key: _decoded(spec) for key, spec in document["columns"]}
        schema = pa.schema(_decoded_type({"struct": document["schema"]}))
        return Fitted(columns, schema, document["findings"], document["by"])
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError) as error:
        raise damaged(name, error) from None


def damaged(name: str, error: Exception) -> DataError:
    problem = printable(f"{type(error).__name__}: {error}"[:300])
    return DataError(f"{name} is damaged, or needs a newer rowfeed ({problem}). Save the features again.")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(encoded(value)).encode()).hexdigest()[:16]


def encoded(value: Any) -> Any:
    """Return a spec, or one of its arguments, as JSON. All that JSON lacks is an object that names its kind."""
    match value:
        case specs.Spec():
            # Without the defaults, a spec that gains an argument keeps its JSON.
            given = {each.name: (encoded(getattr(value, each.name)), each) for each in dataclasses.fields(value)}  # type: ignore[arg-type]
            changed = {
                name: argument
                for name, (argument, field) in given.items()
                if field.default is dataclasses.MISSING or argument != encoded(field.default)
            }
            return {type(value).__name__: changed}
        case np.dtype():
            return name_of(value)
        case np.generic() | np.ndarray():
            return encoded(value.tolist())
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | int() | float() | str():
            return value
        case list() | tuple() | range():
            return [each if type(each) in (str, int) else encoded(each) for each in value]
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case Decimal():
            return {"decimal": str(value)}
        case Mapping():
            return {"dict": {name: encoded(each) for name, each in value.items()}}
        case Tokenizer(definition=definition):
            settings = {"end_tokens": definition.end_tokens, "splits_special_tokens": definition.splits_special_tokens}
            return {"tokenizer": {"json": definition.json, **settings}}
    raise TypeError(f"A spec's argument {value!r:.80} cannot be saved. Give plain numbers, strings or lists.")


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(each) for each in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    match kind:
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content, validate=True)
        case "decimal":
            return Decimal(content)
        case "dict":
            return {name: _decoded(each) for name, each in content.items()}
        case "tokenizer":
            settings = tuple(content["end_tokens"]), content["splits_special_tokens"]
            return Tokenizer(Definition("the saved tokenizer", content["json"], *settings), None, None, lazy=True)
    spec = _SPECS[kind](**{name: _decoded(each) for name, each in content.items()})
    # A name would make it read other files, or ask the Hub.
    if isinstance(spec, specs.Tokens) and not isinstance(spec.tokenizer, Tokenizer):
        raise TypeError("it lacks the definition of its tokenizer")
    return spec


def _encoded_type(kind: pa.DataType) -> Any:
    """Arrow's own serialized schemas are not used, since reading one runs the code of registered extension types."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return {"tensor": [_encoded_type(kind.value_type), kind.shape, kind.permutation]}
    if pa.types.is_struct(kind):
        return {"struct": [[each.name, _encoded_type(each.type)] for each in kind]}
    if pa.types.is_map(kind):
        return {"map": [_encoded_type(kind.key_type), _encoded_type(kind.item_type)]}
    if types.is_list(kind):
        return {"list": [_encoded_type(kind.value_type), getattr(kind, "list_size", -1)]}
    if pa.types.is_timestamp(kind):
        return {"timestamp": [kind.unit, kind.tz]}
    if pa.types.is_decimal(kind):
        return {f"decimal{kind.bit_width}": [kind.precision, kind.scale]}
    return {"binary": [kind.byte_width]} if pa.types.is_fixed_size_binary(kind) else str(kind)


def _decoded_type(value: Any) -> pa.DataType:
    if isinstance(value, str):
        return pa.type_for_alias(value)
    match next(iter(value.items())):
        case "tensor", [element, shape, permutation]:
            return pa.fixed_shape_tensor(_decoded_type(element), shape, permutation=permutation)
        case "struct", fields:
            return pa.struct([(name, _decoded_type(kind)) for name, kind in fields])
        case "map", [key, item]:
            return pa.map_(_decoded_type(key), _decoded_type(item))
        case "list", [element, size]:
            return pa.list_(_decoded_type(element), size)
        case name, arguments if name in _TYPES_OF_ARGUMENTS:
            return getattr(pa, name)(*arguments)
    raise ValueError(f"{value!r} is no type")
