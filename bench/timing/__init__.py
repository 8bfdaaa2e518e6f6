"""The machine, its clocks, and fair races on it."""
