"""XLA's program: its message, its buffers and their order, its counts, and edits to it. It knows nothing of norms."""
