"""The Parquet format: footers, schemas, and the two decoders."""
