"""Compiled code. It releases the GIL, allocates nothing and imports nothing else of rowfeed.

A `flag` is the address of a byte that tells when a thread needs the GIL again: see `_runtime/turns.py`.
"""
