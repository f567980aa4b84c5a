"""Users' code over Parquet or a map-style dataset, as a job."""
