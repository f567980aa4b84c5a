"""The engine: it decodes rows into windows, and gathers batches from them in order."""
