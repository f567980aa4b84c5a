"""Compiled code. It releases the GIL, allocates nothing and imports nothing else of rowfeed."""
