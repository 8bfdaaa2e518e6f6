"""Reads a compiled kernel: its instructions, registers and accesses, and the time that they need."""
