"""Real files from many writers give the values that PyArrow gives."""

import decimal
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import comparable, loader, rows_of

import rowfeed as rf

# Some of these files are sorted.


def single_files(corpus):
    return sorted(
        [*corpus.glob("parquet-testing/**/*.parquet"), *corpus.glob("wild/*.parquet"), *corpus.glob("books/*")]
    )


def flattened(table):
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def expected_rows(array, masked):
    """PyArrow's values, changed as docs/topics/columns.md says."""
    kind = getattr(array.type, "value_type", array.type)
    if pa.types.is_temporal(kind):
        integers = pa.type_for_alias(f"int{kind.bit_width}")
        array = array.cast(integers if kind == array.type else pa.list_(integers))
    is_float = pa.types.is_floating(kind) or pa.types.is_decimal(kind)

    def number(value):
        if value is None:
            return math.nan if is_float and not masked else None
        return float(value) if isinstance(value, decimal.Decimal) else value

    if is_float and pa.types.is_list(array.type):
        return [[number(value) for value in row or []] for row in array.to_pylist()]
    return [number(value) for value in array.to_pylist()]


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_column_equals_pyarrows(corpus, shuffle):
    files = single_files(corpus)
    assert len(files) > 50
    for path in files:
        table = flattened(pq.ParquetFile(path).read())
        columns = {name: name for name in table.column_names} | {"#": rf.RowIndex()}
        options = {"shuffle": shuffle, "window_rows": len(table) // 3 + 1}
        for batch in loader(path, 5000, columns=columns, nulls="mask", **options):
            for name in table.column_names:
                expected = expected_rows(table[name].take(batch["#"]), f"{name}_mask" in batch)
                assert comparable(rows_of(batch, name)) == comparable(expected), (path.name, name)


def test_arrow_output_equals_pyarrows_table(corpus):
    for path in single_files(corpus):
        table = pq.ParquetFile(path).read()
        found = pa.concat_tables(loader(path, 777, output="arrow"))
        assert found.schema.types == table.schema.types, path.name
        for name in table.column_names:
            same = found[name].equals(table[name])
            assert same or comparable(found[name].to_pylist()) == comparable(table[name].to_pylist()), (path.name, name)
