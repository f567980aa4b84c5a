"""Tables: the rows of Parquet files or of frames in memory that a loader can plan over."""
