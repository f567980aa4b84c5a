"""From column specs to batches: resolves the specs into a program, which gathers from windows."""
