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
from fusednorm.bench.timing import measure
from fusednorm.bench.workloads import neighbourhoods, shapes
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS, Neighbourhood
from fusednorm.bench.workloads.quantizers import QUANTIZERS
from fusednorm.bench.workloads.shapes import Forward, Structs
from fusednorm.kernels import backends, compat, offline
from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.ir import device
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.operands import Arrays, Shape
from fusednorm.kernels.ir.spec import Call

IMPLEMENTATIONS = ("triton", "default")  # Under any other, `fuse` makes no region.
ONLY_TRITON = "regions run only on Triton"
ONLY_THE_PASS = "only the pass fuses this quantizer, as the default on a GPU from JAX 0.11"
_RAGGED_TOKENS = 67


def takes_the_pass(implementation: str) -> bool:
    """Under `jit`, as everything here is. Otherwise it takes the rewriter."""
    return compat.HAS_HOOK and implementation == "default"


@dataclasses.dataclass(frozen=True)
class Site:
    name: str
    shape: Shape  # Rows and width, or the whole of x's, with the samples first.
    dtype: str = "bfloat16"
    param_dtype: str = "float32"
    hard: bool = False  # Rows are off zero and of different sizes, so that a stray lane or another row's sum shows.
    is_merged: bool = False  # Its `calls` are those of the pass, and not the rewriter's.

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
        if self.is_merged:
            return _merged_calls(self, gpu)
        return [] if self.place.needs_the_pass else _calls(self, self.place, gpu)

    def for_the_pass(self) -> "Site":
        return dataclasses.replace(self, is_merged=compat.HAS_HOOK and not self.place.by_hand)

    def obstacle(self, implementation: str, gpu: Gpu) -> str | None:
        if implementation not in IMPLEMENTATIONS:
            return ONLY_TRITON
        if self.misfit or implementation == "default":
            return self.misfit
        if self.place.needs_the_pass:
            return ONLY_THE_PASS
        if not (calls := [call for _, call in self.calls(gpu)]):
            return "fuse makes no kernel of it here; the fusednorm logger says why"
        return shapes.refusal(implementation, calls)

    def hard_cases(self) -> Iterator["Site"]:
        """Ragged ones, the most wanted first. The last has this one's own shape."""
        samples, *inner, width = neighbourhoods.with_samples(self.shape)
        tokens = math.prod(inner)
        if self.is_merged:  # XLA's kernels change with the sizes, and each try is a compilation.
            yield dataclasses.replace(self, shape=(samples, inner[0] + 3, *inner[1:], width), hard=True)
            yield dataclasses.replace(self, hard=True)
            return
        if self.place.is_split:  # Its plans are for one size of image.
            yield dataclasses.replace(self, shape=(min(samples, 3), *inner, width), hard=True)
        # A plan's key may hold which axis is the longest, or the row count's size and alignment.
        powers = [2**power for power in range(tokens.bit_length())]
        odd = [power + 3 for power in powers if power > _RAGGED_TOKENS]
        for count in (min(_RAGGED_TOKENS, tokens + 1), *odd, *(power + math.gcd(tokens, 8) for power in powers)):
            yield dataclasses.replace(self, shape=(samples, count, *[1] * (len(inner) - 1), width), hard=True)
        yield dataclasses.replace(self, hard=True)


@functools.lru_cache(maxsize=256)
def _calls(site: Site, place: Neighbourhood, gpu: Gpu) -> list[tuple[str, Call]]:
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
def _merged_calls(site: Site, gpu: Gpu) -> list[tuple[str, Call]]:
    """As XLA compiles it for the GPU that is here, if that is the one."""
    forward, found = site.forward(), dict[Call, str]()
    with jax.enable_x64(site.uses_f64):
        values = site.structs()
        for phase in (phase for phase in site.phases if phase != "backward"):
            arguments = shapes.operands(values) if phase == "forward" else values
            function = forward if phase == "forward" else shapes.training_step(forward)
            if device.target_gpu() == gpu:
                compiled = jax.jit(function).lower(arguments).compile(measure.COMPILER_OPTIONS)
            else:
                compiled = offline.compile_for(function, arguments, gpu=gpu)
            for launch in noted.launches_in(compiled.as_text() or ""):
                found.setdefault(launch.call, phase)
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
