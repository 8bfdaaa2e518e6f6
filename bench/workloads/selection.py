"""Turns the command's flags into the workloads to run."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar

from fusednorm.bench import accuracy
from fusednorm.bench.accuracy import Case, periodic
from fusednorm.bench.output.results import OURS, Row, title
from fusednorm.bench.workloads import block_models, narrow_models, neighbourhoods, quantizers, shapes
from fusednorm.bench.workloads.block_models import BlockConfig
from fusednorm.bench.workloads.blocks import BLOCKS
from fusednorm.bench.workloads.models import Config
from fusednorm.bench.workloads.neighbourhoods import NEIGHBOURHOODS
from fusednorm.bench.workloads.quantizers import QUANTIZERS
from fusednorm.bench.workloads.shapes import PHASES, WORKLOADS, Forward, Structs
from fusednorm.bench.workloads.sites import IMPLEMENTATIONS as FUSE_IMPLEMENTATIONS
from fusednorm.bench.workloads.sites import Site
from fusednorm.kernels import backends
from fusednorm.kernels.ir.device import INTERPRETED, Gpu
from fusednorm.kernels.ir.spec import Call

NORMS: tuple[str, ...] = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm", "layer_norm_axis0")
NORMS += ("adaln_per_sample", "adaln_per_token")
ALL_NEIGHBOURHOODS, ALL_QUANTIZERS, ALL_BLOCKS = "all_neighbourhoods", "all_quantizers", "all_blocks"
ALL_NARROW_BLOCKS = "all_narrow_blocks"
DTYPES = ("bfloat16", "float16", "float32", "float64")
# (promote_stats, use_fast_variance)
MODES = {"default": (True, True), "native": (False, True), "two-pass": (True, False), "native-two-pass": (False, False)}
ALL_MODES = tuple(MODES)
_SAMPLES = 4  # Of per-sample modulation, where they divide the rows.
_TYPICAL_SHAPE = (24576, 4096)  # For an operation that no built-in workload has.
_RAGGED_ROWS = 4 * 67


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str  # The model's, or empty.
    case: Case

    kind_prefix: ClassVar[str] = ""
    phases: ClassVar[tuple[str, ...]] = PHASES
    misfit: ClassVar[None] = None  # A norm takes any shape.

    def __str__(self) -> str:
        return title(self.fields())

    def fields(self) -> Row:
        case = self.case
        return {
            "workload": self.name,
            "operation": operation(case),
            "rows": rows(case),
            "width": case.width,
            "dtype": case.dtype,
            "param_dtype": case.param_dtype,
            "residual_dtype": case.residual,
            "result_dtype": case.result_dtype,
        }

    @property
    def mode(self) -> str:
        return mode(self.case)

    @property
    def uses_f64(self) -> bool:
        return self.case.uses_f64

    def structs(self) -> Structs:
        return shapes.structs(self.case)

    def least_bytes(self) -> dict[str, int]:
        return shapes.least_bytes(self.case)

    def timing_bytes(self) -> int:
        """The inputs and outputs, the copy's own, and as much again for temporaries."""
        return 3 * self.least_bytes()["training"]

    def forward(self, **backend: Any) -> Forward:
        return accuracy.forward(self.case, **backend)

    def step(self, **backend: Any) -> Forward:
        return accuracy.step(self.case, **backend)

    def inputs(self) -> periodic.Inputs:
        return periodic.Inputs(self.case)

    def calls(self, gpu: Gpu) -> list[tuple[str, Call]]:
        return list(backend_calls(self.case, gpu).items())

    def obstacle(self, implementation: str, gpu: Gpu) -> str | None:
        return obstacle(implementation, self.case, gpu)

    def hard_cases(self) -> Iterator["Workload"]:
        """Ragged rows that are far from zero, the most wanted first."""
        case, own = self.case, rows(self.case)
        # Over an axis that is not the last, a plan's key holds the row count's size and alignment.
        as_aligned = (2**power + math.gcd(own, 8) for power in range(own.bit_length()))
        for count in (min(_RAGGED_ROWS, own + 4), *as_aligned, own):
            ragged = case_of(operation(case), count, case.width)
            hard = dataclasses.replace(case, shape=ragged.shape, param_shape=ragged.param_shape, x=lambda x: 10 + x)
            yield Workload(self.name, hard)


Subject = Workload | Site  # What can be counted, timed and tuned alone.


def rows(case: Case) -> int:
    return math.prod(case.shape) // case.width


def operation(case: Case) -> str:
    norm = "layer_norm" if case.center else "rms_norm"
    if case.residual:
        return f"add_{norm}"
    if case.center and case.param_shape:
        return "adaln_per_token" if case.param_shape == case.shape else "adaln_per_sample"
    return f"{norm}_axis0" if case.center and case.axes == (0,) else norm


def mode(case: Case) -> str:
    return next(name for name, flags in MODES.items() if flags == (case.promote_stats, case.use_fast_variance))


def in_mode(case: Case, name: str) -> Case | None:
    """The case in that mode, or None: RMSNorm has one variance method, and only 16-bit floats sum natively."""
    promote_stats, use_fast_variance = MODES[name]
    if not (promote_stats or case.total_dtype in ("bfloat16", "float16")) or not (use_fast_variance or case.center):
        return None
    return dataclasses.replace(case, promote_stats=promote_stats, use_fast_variance=use_fast_variance)


def case_of(name: str, row_count: int, width: int) -> Case:
    options: dict[str, Any] = {"residual": "bfloat16"} if name.startswith("add_") else {}
    shape: tuple[int, ...] = (row_count, width)
    if name == "layer_norm_axis0":
        shape, options = (width, row_count), {"axes": (0,)}
    elif name.startswith("adaln"):
        options = {"param_shape": shape, "param_dtype": "bfloat16", "scale_offset": 1.0}
        if name == "adaln_per_sample":
            samples = math.gcd(_SAMPLES, row_count)
            shape, options["param_shape"] = (samples, row_count // samples, width), (samples, 1, width)
    return Case(shape, "bfloat16", center="rms" not in name, **options)


def backend_options(name: str, interpret: bool = False) -> dict[str, Any]:
    """The functions' and the layers' arguments for one of `OURS`."""
    return {"implementation": None if name == "default" else name, "interpret": interpret and name in backends.BACKENDS}


def backend_calls(case: Case, gpu: Gpu) -> dict[str, Call]:
    return {
        kind: dataclasses.replace(call, spec=dataclasses.replace(call.spec, interpret=gpu == INTERPRETED))
        for kind, call in shapes.calls(case, gpu).items()
    }


def obstacle(backend: str, case: Case, gpu: Gpu) -> str | None:
    """Why a kernel back end can't train on the case, if it says so beforehand."""
    return shapes.refusal(backend, backend_calls(case, gpu).values()) if backend in backends.BACKENDS else None


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the flags chose. An empty field leaves the choice to the subcommand."""

    shapes: tuple[tuple[int, int], ...] = ()
    operations: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    param_dtype: str | None = None
    modes: tuple[str, ...] = ()
    implementations: tuple[str, ...] = ()
    residual_dtype: str | None = None  # Of the residual and of the sum.
    result_dtype: str | None = None
    headline: bool = False  # "All" of a group means a few.

    def workloads(self, built_in: dict[str, Case] = WORKLOADS) -> list[Workload]:
        norms = [name for name in self.operations if name in NORMS]
        if self.shapes:
            norms = norms if self.operations else ["layer_norm", "rms_norm"]
            found = [Workload("", case_of(name, *shape)) for name in norms for shape in self.shapes]
        else:
            found = [Workload(*pair) for pair in built_in.items() if not self.operations or operation(pair[1]) in norms]
            covered = {operation(workload.case) for workload in found}
            found += [Workload("", case_of(name, *_TYPICAL_SHAPE)) for name in norms if name not in covered]
        return [Workload(w.name, self._typed(w.case, d)) for w in found for d in self.dtypes or [w.case.dtype]]

    def in_modes(self, case: Case, otherwise: tuple[str, ...] = ("default",)) -> list[Case]:
        return [found for name in self.modes or otherwise if (found := in_mode(case, name))]

    def admits(self, case: Case) -> bool:
        pairs = ((operation(case), self.operations), (case.dtype, self.dtypes), (mode(case), self.modes))
        dtypes = (
            (case.param_dtype, self.param_dtype),
            (case.total_dtype, case.residual and self.residual_dtype),
            (case.result_dtype, self.result_dtype),
        )
        listed = all(not chosen or own in chosen for own, chosen in pairs)
        return listed and all(chosen in (None, own) for own, chosen in dtypes)

    def configs(self, model: str, shape: tuple[int, int]) -> list[Config]:
        """The configs of the "block", the "stack" or "decode". With --shape they run only when named."""
        if model not in self.operations and (self.operations or self.shapes):
            return []
        own = DTYPES if model == "decode" else ("float64",)  # A model is served with its weights in its own dtype.
        return [
            Config(*size, dtype, self.param_dtype or (dtype if dtype in own else "float32"), norm)
            for size in self.shapes or [shape]
            for dtype in self.dtypes or ["bfloat16"]
            for norm in ("layer_norm", "rms_norm")
        ]

    def sites(self, small: bool = False) -> list[Site]:
        found = []
        names = self._for_fuse(ALL_NEIGHBOURHOODS, tuple(NEIGHBOURHOODS), neighbourhoods.HEADLINE)
        for name in names + self._for_fuse(ALL_QUANTIZERS, tuple(QUANTIZERS), quantizers.HEADLINE):
            place = Site(name, ()).place
            found += [
                Site(name, shape, dtype, self.param_dtype or ("float64" if dtype == "float64" else "float32"))
                for shape in self.shapes
                or ([place.small_shape] if small else place.shapes[: 1 if self.headline else None])
                for dtype in self.dtypes or ["bfloat16"]
            ]
        return found

    def blocks(self, small: bool = False) -> list[BlockConfig]:
        groups = (
            (ALL_BLOCKS, tuple(BLOCKS), block_models),
            (ALL_NARROW_BLOCKS, narrow_models.NARROW_BLOCKS, narrow_models),
        )
        return [
            narrow_models.config(name, shape, dtype)
            for group, every, kind in groups
            for name in self._for_fuse(group, every, kind.HEADLINE)
            for shape in self.shapes or [kind.SMALL_SHAPE if small else kind.TYPICAL_SHAPE]
            for dtype in self.dtypes or ["bfloat16"]
        ]

    def _for_fuse(self, group: str, every: tuple[str, ...], headline: tuple[str, ...]) -> list[str]:
        """The group's names to run: by default all, unless a flag asks for a shape or a plain norm's option."""
        can_fuse = not self.implementations or not set(self.implementations).isdisjoint(FUSE_IMPLEMENTATIONS)
        is_plain = self.shapes or self.result_dtype or "default" not in (self.modes or ["default"]) or not can_fuse
        has_group = group in self.operations or not (self.operations or is_plain)
        grouped = (headline if self.headline else every) if has_group else ()
        return [name for name in every if name in self.operations or name in grouped]

    @property
    def in_models(self) -> list[str]:
        """The implementations that a model's layers use: those of ours that were named, or the default."""
        return [name for name in self.implementations if name in OURS] or ["default"]

    def _typed(self, case: Case, dtype: str) -> Case:
        follows_x = case.param_dtype == case.dtype or dtype == "float64"  # Modulation is an activation.
        param_dtype = self.param_dtype or (dtype if follows_x else case.param_dtype)
        case = dataclasses.replace(case, dtype=dtype, param_dtype=param_dtype, out_dtype=self.result_dtype)
        if not case.residual:
            return case
        return dataclasses.replace(case, residual=self.residual_dtype or dtype, residual_dtype=self.residual_dtype)
