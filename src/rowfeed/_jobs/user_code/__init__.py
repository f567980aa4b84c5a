"""Fingerprints of the code and values that a job runs, by which a rerun tells whether it is the same job."""
