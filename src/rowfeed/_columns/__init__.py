"""From column specs to batches: resolve the specs, fill a window, gather from it."""
