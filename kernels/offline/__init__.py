"""Compiling for a GPU that is not here, and counting what the result would do."""

from fusednorm.kernels.offline.compiler import NoGpuCompilerError, compile_for, devices, lower

__all__ = ["NoGpuCompilerError", "compile_for", "devices", "lower"]
