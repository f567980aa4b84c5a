"""Compiled code. It imports nothing else of rowfeed and, but for `objects`, releases the GIL and allocates nothing.

A `flag` is the address of a byte that tells when a thread needs the GIL again: see `_runtime/turns.py`.
"""
