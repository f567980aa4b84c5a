"""Threads, processes, buffers and argument checks: nothing here knows about data formats."""
