"""The former home of what `rowfeed._parquet.widening` now holds."""

from rowfeed._parquet.widening import common_schema, conform, widen

__all__ = ["common_schema", "conform", "widen"]
