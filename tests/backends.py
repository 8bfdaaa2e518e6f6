"""The back ends that can run here, as keyword arguments that force them."""

import jax
import pytest

from fusednorm.bench.workloads import shapes
from fusednorm.kernels import backends
from fusednorm.kernels.ir import device

HAS_GPU = jax.default_backend() == "gpu"
HAS_PALLAS = jax.__version_info__ >= (0, 11)

REFERENCE = {"implementation": "xla"}
TRITON = {"implementation": "triton", "interpret": True}
PALLAS = {"implementation": "pallas", "interpret": True}

KERNELS = {"triton-interpreted": TRITON}
if HAS_PALLAS:
    KERNELS["pallas-interpreted"] = PALLAS
if HAS_GPU:
    KERNELS["triton-gpu"] = {"implementation": "triton"}
if HAS_GPU and HAS_PALLAS:
    KERNELS["pallas-gpu"] = {"implementation": "pallas"}
TRITON_KERNELS = {name: backend for name, backend in KERNELS.items() if backend["implementation"] == "triton"}
EVERY = {"reference": REFERENCE} | KERNELS
GENERAL = {name: backend for name, backend in EVERY.items() if backend["implementation"] != "pallas"}


def _is_among(name, kinds):
    return name.split("-")[0] in kinds.split()


def _marks(name, marks):
    """A GPU runs every case, as the tiers go by what the CPU takes."""
    return () if name.endswith("-gpu") else marks


def _label(value):
    return getattr(value, "__name__", None) or str(value)


def over(named, slow=""):
    """Each back end. `slow` names those that `make test` leaves out on the CPU, such as "reference pallas"."""
    cases = [
        pytest.param(backend, id=name, marks=_marks(name, pytest.mark.slow if _is_among(name, slow) else ()))
        for name, backend in named.items()
    ]
    return pytest.mark.parametrize("backend", cases)


def on(kinds, *cases, marks=(), among=EVERY):
    """Each case, a value or a tuple of them, on the back ends named, such as "reference triton"."""
    return [
        pytest.param(backend, *values, id=f"{name}: {', '.join(map(_label, values))}", marks=_marks(name, marks))
        for name, backend in among.items()
        if _is_among(name, kinds)
        for values in (case if isinstance(case, tuple) else (case,) for case in cases)
    ]


def pallas_calls(case, gpu):
    """As Pallas gets them where it was asked for, which widens a parameter that is one number for a row."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEDNORM_IMPLEMENTATION", "pallas")
        return [backends.at_full_width(call) for call in shapes.calls(case, gpu).values()]


def accepts(backend, case):
    """Only Pallas may refuse a case, and its own tests pin which."""
    if backend["implementation"] != "pallas":
        return True
    gpu = device.INTERPRETED if backend.get("interpret") else device.target_gpu()
    pallas = backends.load("pallas")
    return not any(pallas.missing(call) or pallas.refusal(call) for call in pallas_calls(case, gpu))
