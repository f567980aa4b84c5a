"""The loader: its public face, its position, its rank, and what becomes of batches after the engine."""
