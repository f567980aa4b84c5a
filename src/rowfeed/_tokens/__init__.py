"""Tokenized documents, and the rows that they are packed into."""
