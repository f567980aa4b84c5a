"""The batches of training for rows that no loader reads: those of a request, or of a job."""
