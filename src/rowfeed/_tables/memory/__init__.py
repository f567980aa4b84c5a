"""Tables in memory, which stand in for Parquet files."""
