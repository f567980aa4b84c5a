"""Datasets: sets of rows that a loader can plan over."""
