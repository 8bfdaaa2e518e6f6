"""Runs a fused function by itself: for `interpret=True`, and for a forced call outside `jit`."""
