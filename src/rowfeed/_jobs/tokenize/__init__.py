"""Text to token files, as a job."""
