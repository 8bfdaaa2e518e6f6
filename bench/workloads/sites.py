"""A neighbourhood at one shape and dtype, with the methods that the commands use on a plain norm's `Workload`."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from fusednorm.bench.accuracy import Error, periodic, quantized, unfused
from fusednorm.bench.output.results import Row, title
from fusednorm.bench.workloads import neighbourhoods, shapes
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS, Neighbourhood
from fusednorm.bench.workloads.quantizers import QUANTIZERS
from fusednorm.bench.workloads.shapes import Forward, Structs
from fusednorm.kernels import backends, compat, offline
from fusednorm.kernels.fuse import hook
from fusednorm.kernels.fuse.deciding import decide
from fusednorm.kernels.fuse.reasons import Reason
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.operands import Arrays, Shape
from fusednorm.kernels.ir.spec import Call
from fusednorm.kernels.tuner import timers

IMPLEMENTATIONS = ("triton", "default")  # `fuse` takes no other that makes a kernel.
ONLY_TRITON = "fuse's kernels run only on Triton"
NO_KERNEL = "fuse makes no kernel of it here; the fusednorm logger says why"


def obstacle_to_forcing(gpu: Gpu) -> str | None:
    """Why `fuse` can't be forced on that GPU, or interpreted."""
    if not compat.HAS_HOOK:
        return Reason.OLD_JAX.value
    try:
        if gpu == device.INTERPRETED:
            offline.devices()
    except offline.NoGpuCompilerError as error:
        return str(error)
    return None


@dataclasses.dataclass(frozen=True)
class Site:
    name: str
    shape: Shape  # Rows and width, or the whole of x's, with the samples first.
    dtype: str = "bfloat16"
    param_dtype: str = "float32"
    hard: bool = False  # Rows are off zero and of different sizes, so that a stray lane or another row's sum shows.
    is_forced: bool = False  # Its `calls` are those of implementation="triton".

    kind_prefix: ClassVar[str] = "fuse_"
    mode: ClassVar[str] = "default"

    def __str__(self) -> str:
        return title(self.fields())

    def fields(self) -> Row:
        sizes = {"rows": math.prod(self.shape[:-1]), "width": self.shape[-1], "shape": list(self.shape)}
        return {"operation": self.name, **sizes, "dtype": self.dtype, "param_dtype": self.param_dtype}

    @property
    def place(self) -> Neighbourhood:
        return NEIGHBOURHOODS.get(self.name) or QUANTIZERS[self.name]

    @property
    def phases(self) -> tuple[str, ...]:
        return self.place.phases

    @property
    def uses_f64(self) -> bool:
        return "float64" in (self.dtype, self.param_dtype)

    @property
    def misfit(self) -> str | None:
        """Why the function itself can't take this shape."""
        step, width = self.place.width_multiple, self.shape[-1]
        if width % step == 0:
            return None
        return f"{self.name} needs a width that is a multiple of {step}, not {width}; give another --shape"

    def _types(self) -> Structs:
        return self.place.types_at(self.shape, self.dtype, self.param_dtype)

    def results(self) -> Structs:
        with jax.enable_x64(self.uses_f64):
            results = jax.eval_shape(self.unfused(), self._types())
        return {name: jax.ShapeDtypeStruct(y.shape, y.dtype) for name, y in results.items()}

    def structs(self) -> Structs:
        """The operands, and the cotangents if it trains."""
        return self._types() | {f"d{name}": y for name, y in self.results().items() if "training" in self.phases}

    def least_bytes(self) -> dict[str, int]:
        return self.place.least_bytes(self._types())

    def timing_bytes(self) -> int:
        """As for a plain norm, and the oracle's wide results and temporaries."""
        return 8 * max(self.least_bytes().values())

    def unfused(self) -> Forward:
        return neighbourhoods.as_forward(self.place.function)

    def forward(self, **backend: Any) -> Forward:
        return neighbourhoods.as_forward(self.place.fused(**backend))

    def step(self, **backend: Any) -> Forward:
        """Every result and every gradient, for checking."""
        forward = self.forward(**backend)
        return shapes.training_step(forward, all_gradients=True) if "training" in self.phases else forward

    def inputs(self) -> "Inputs":
        return Inputs(self)

    def calls(self, gpu: Gpu) -> list[tuple[str, Call]]:
        """Each distinct call, with the shortest phase that makes it. A phase may make any number."""
        if self.place.by_hand:
            return _calls(self, gpu)
        return _merged_calls(self, self.place, gpu) if compat.HAS_HOOK and not self.misfit else []

    def obstacle(self, implementation: str, gpu: Gpu) -> str | None:
        if implementation not in IMPLEMENTATIONS:
            return ONLY_TRITON
        if self.misfit or implementation == "default":
            return self.misfit
        if self.place.by_hand:
            return shapes.refusal(implementation, [call for _, call in self.calls(gpu)])
        return obstacle_to_forcing(gpu)

    def hard_cases(self) -> Iterator["Site"]:
        """Ragged cases like this one, the most wanted first. The last has its own shape."""
        samples, *inner, width = neighbourhoods.with_samples(self.shape)
        if self.place.by_hand:  # Its plans are for one size of image.
            yield dataclasses.replace(self, shape=(min(samples, 3), *inner, width), hard=True)
        else:  # XLA's kernels change with the sizes, and each try is a compilation.
            yield dataclasses.replace(self, shape=(samples, inner[0] + 3, *inner[1:], width), hard=True)
        yield dataclasses.replace(self, hard=True)


@functools.lru_cache(maxsize=256)
def _calls(site: Site, gpu: Gpu) -> list[tuple[str, Call]]:
    forward = site.forward(implementation="triton", interpret=gpu == device.INTERPRETED)
    with jax.enable_x64(site.uses_f64):
        values = site.structs()
        inference = shapes.calls_in(jax.make_jaxpr(forward)(shapes.operands(values)), gpu)
        training = shapes.calls_in(jax.make_jaxpr(shapes.training_step(forward))(values), gpu)
    phases = [("forward", call) for call in inference]
    phases += [("backward" if call.kind == "backward" else "training", call) for call in training]
    found: dict[Any, tuple[str, Call]] = {}
    for phase, call in phases:
        found.setdefault((call.kind, call.region, call.operands, call.results), (phase, backends.at_full_width(call)))
    return list(found.values())


@functools.lru_cache(maxsize=256)
def _merged_calls(site: Site, place: Neighbourhood, gpu: Gpu) -> list[tuple[str, Call]]:
    """The calls that the pass decides on: for the GPU that is here, if that is the one."""
    forward, found = site.forward(implementation="triton" if site.is_forced else None), dict[Call, str]()
    with jax.enable_x64(site.uses_f64):
        values = site.structs()
        for phase in (phase for phase in place.phases if phase != "backward"):
            function, arguments = shapes.in_phase(phase, forward, values)
            if device.target_gpu() == gpu:
                scheduled = hook.scheduled(jax.jit(function).lower(arguments), timers.COMPILER_OPTIONS)
            else:  # The interpreter runs an H100's program.
                absent = device.H100 if gpu == device.INTERPRETED else gpu
                scheduled = hook.scheduled(offline.lower(function, arguments, gpu=absent))
            for kernel in decide(*scheduled).kernels:
                found.setdefault(kernel.build.call, phase)
    return [(phase, call) for call, phase in found.items()]


class Inputs:
    """Random values of any size. The large ones are made on the device."""

    def __init__(self, site: Site) -> None:
        self._site, self._structs = site, site.structs()

    def on_device(self, seed: int = 0) -> Arrays:
        rng, values = np.random.default_rng(seed), {}
        for name, struct in self._structs.items():
            normal: Any
            if struct.size > unfused.SMALL:
                normal = periodic.random_like(jnp.zeros(struct.shape, jnp.float32), rng.integers(2**31))
            else:
                normal = np.asarray(rng.standard_normal(struct.shape, np.float32))
            if self._site.hard and name == self._site.place.arguments[0]:
                normal = (1 + normal) * np.exp2(rng.uniform(-2, 2, (*struct.shape[:-1], 1))).astype(np.float32)
            values[name] = jax.device_put(neighbourhoods.drawn(name, normal).astype(struct.dtype))
        return values

    def for_timing(self, copies: int) -> list[Arrays]:
        """`on_device()`, and then that many other sets."""
        return [self.on_device(seed) for seed in range(copies + 1)]

    @functools.cached_property
    def _oracle(self) -> unfused.Oracle | quantized.Oracle:
        return self._site.place.oracle(self.on_device())

    def errors(self, results: Arrays) -> dict[str, Error]:
        """Of what was computed from `on_device()`."""
        wanted = self._site.results() | {f"d{name}": struct for name, struct in self._structs.items()}
        for name, result in results.items():
            dtype = wanted[name].dtype
            if result.dtype != dtype:
                raise TypeError(f"{name} is {result.dtype}, not {dtype}")
        return self._oracle.errors(results)
