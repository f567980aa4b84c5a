"""Decodes rows into windows, from which batches are gathered."""
