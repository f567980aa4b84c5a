"""Rewrites Parquet, CSV and JSON Lines, as a job."""
