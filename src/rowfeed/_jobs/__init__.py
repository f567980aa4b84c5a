"""Resumable parallel passes over data."""
