"""Which row comes when: arithmetic on row counts, with no I/O."""
