"""Rows, in the results file and on the terminal."""
