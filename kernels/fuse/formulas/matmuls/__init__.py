"""Reads XLA's narrow matmuls as operations on a row: those in its Triton fusions, and its calls of cuBLAS."""
