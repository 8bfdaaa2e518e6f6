"""Turns a region's formulas into the Triton functions that the skeleton calls."""
