"""Turns conversations into text with a chat template, and finds the parts that the assistant wrote."""
