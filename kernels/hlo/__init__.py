"""XLA's scheduled program: reading it, what may move in it, and writing it back. It knows nothing of norms."""
