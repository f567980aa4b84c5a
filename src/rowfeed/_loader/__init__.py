"""The loader: the pipeline that turns a plan into a stream of batches."""
