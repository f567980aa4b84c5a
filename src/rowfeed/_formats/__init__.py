"""Tells file formats apart, and reads those that are text: plain text, JSON Lines and CSV."""
