"""Flax modules that run the fused norms."""
