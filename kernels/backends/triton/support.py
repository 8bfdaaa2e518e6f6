"""Which installations, GPUs and calls the kernels cover."""

import importlib

from fusednorm.kernels import compat
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.ir.values import ROUNDED, in_order

_TOOLCHAIN = "fusednorm.kernels.backends.triton.toolchain"
_INSTALL = "On Linux, install fusednorm with its cuda12 or cuda13 extra, or run: pip install jax-triton 'jax[cuda13]'"


def _import_fault(interpret: bool) -> str | None:
    """Why the toolchain does not import. It is tried anew each time, since the cause may pass."""
    package = "Triton"
    try:
        toolchain, package = importlib.import_module(_TOOLCHAIN), "jax-triton"
        return None if interpret else toolchain.version_conflict()
    except Exception as error:
        if str(getattr(error, "name", "")).partition(".")[0] in ("jax", "jaxlib"):
            return compat.lacking(error)
        return f"{package} does not import ({type(error).__name__}: {error}). {_INSTALL}"


def fault_on(gpu: Gpu, interpret: bool = False) -> str | None:
    if gpu.compute_capability < 80:
        return f"Triton needs compute capability 8.0, and {gpu.name} has {gpu.compute_capability / 10}"
    return (None if interpret else compat.refused_plugin()) or _import_fault(interpret)


def missing(call: Call) -> str | None:
    return fault_on(call.gpu, call.spec.interpret)


def refusal(call: Call) -> str | None:
    values = in_order(call.roots)
    dtypes = {t.dtype for t in call.tensors.values()} | {v.attribute for v in values if v.op in (*ROUNDED, "to_bits")}
    if call.gpu.compute_capability < 89 and any(dtype.name.startswith("float8") for dtype in dtypes):
        return f"it takes 8-bit floats from compute capability 8.9, and {call.gpu.name} has less"
    if call.spec.compute_dtype.itemsize > 4 and any(v.op in ("reduce_precision", "to_integer") for v in values):
        return "it takes no reduce_precision, and no cast to an integer, beside f64"
    return None


def joins_cuda_graphs() -> bool:
    """False with jax-triton 0.3, whose older kind of custom call XLA never captures."""
    return compat.CAPTURES_KERNELS and importlib.import_module(_TOOLCHAIN).is_new_jax_triton()
