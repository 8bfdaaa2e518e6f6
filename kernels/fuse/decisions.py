"""What `decide` gives, `verify` checks and `apply` carries out. It names XLA's instructions, and none of the search."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.backends.triton import launches
from fusednorm.kernels.backends.triton.launches import Launch
from fusednorm.kernels.backends.triton.matmuls import launches as matmul_launches
from fusednorm.kernels.backends.triton.matmuls import plans as matmul_plans
from fusednorm.kernels.backends.triton.matmuls.plans import SweepPlan
from fusednorm.kernels.backends.triton.plans import Plan
from fusednorm.kernels.fuse.records import Record
from fusednorm.kernels.hlo.program import Computation, Index, Node, Type
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.spec import Call, Spec

FEW_SLABS = 512  # A kernel with matmuls leaves a slab for each tile. XLA first adds those up to so many.


class Target(NamedTuple):
    """All that decisions depend on, besides the program."""

    gpu: Gpu
    memory_bytes: int
    spec: Spec = Spec(())
    trials: Mapping[str, tuning.Choice] = {}


class Build(NamedTuple):
    """All that a kernel's code depends on. Identical layers have equal ones."""

    call: Call
    plan: Plan

    @property
    def launches(self) -> list[Launch]:
        return _launches(self)

    @property
    def operations(self) -> int:
        """Of its matmuls."""
        return matmul_plans.operations(self.call, self.plan) if isinstance(self.plan, SweepPlan) else 0

    @property
    def is_lightest(self) -> bool:
        """Whether it has matmuls, and the kind of plan that needs the fewest registers for them."""
        return isinstance(self.plan, SweepPlan) and self.plan.shares_rows

    @property
    def is_forced(self) -> bool:
        return self.call.spec.needs_kernel


@functools.lru_cache(maxsize=1024)
def _launches(build: Build) -> list[Launch]:
    call, plan = build
    return [matmul_launches.describe(call, plan)] if isinstance(plan, SweepPlan) else launches.describe(call, plan)


class Verdict(NamedTuple):
    """How good a build is: by its machine code, or the best that can be hoped for until that is compiled."""

    fits: bool = True  # In an SM's shared memory.
    spills: bool = False
    arithmetic_share: float = 0


class Partial(NamedTuple):
    """How XLA finishes a sum over rows, of which our kernel leaves one slab for each program."""

    fusion: Node  # The one of XLA's that is cut down to do it.
    result: Node  # In that fusion: what it gives, and the reduction on the way there.
    summing: Node
    slabs_last: bool

    def can_be_thinned(self, size: int) -> bool:
        """Whether so many partial sums are worth adding up in two launches, and lie so that they can be."""
        is_a_sum = self.summing.called[0].root.opcode == "add"
        return is_a_sum and not self.slabs_last and size > 2 * FEW_SLABS * self.summing.type.size


class Output(NamedTuple):
    """An array of XLA's program that a kernel of ours now writes."""

    origin: Node
    place: Index  # In the origin's result.
    type: Type
    overwrites: str | None = None  # The input whose memory it takes.
    partial: Partial | None = None
    is_refitted: bool = False  # It is a layer's partial sums, of which our kernel leaves another number.


class Prepared(NamedTuple):
    """What a tiny kernel of XLA's is to work out just before ours: where a dynamic slice starts, or a matrix."""

    place: Node  # In one of the fusions that ours replaces.
    inputs: Mapping[Node, str]  # For each of that fusion's parameters that it needs, the name among the kernel's.
    is_a_matrix: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    build: Build
    replaced: tuple[Node, ...]
    inputs: Mapping[str, Node]  # By the names of the call's operands.
    outputs: Mapping[str, Output]
    moved_bytes: tuple[int, ...]  # By each launch.
    subject: Node  # A profile gives the kernel this instruction's name and line.
    prepared: Mapping[str, Prepared] = dataclasses.field(default_factory=dict)  # By the names of the call's operands.

    def __repr__(self) -> str:
        return self.build.launches[-1].name


Entry = Node | Kernel


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The new order of a computation in which something is merged."""

    computation: Computation
    caller: Node | None
    entries: tuple[Entry, ...]
    awaits: Mapping[Entry, tuple[Entry, ...]]  # The control edges that lead to each.

    @property
    def kernels(self) -> list[Kernel]:
        return [entry for entry in self.entries if isinstance(entry, Kernel)]


@dataclasses.dataclass(frozen=True)
class Decisions:
    target: Target
    records: tuple[Record, ...]  # One for each reduction under `fuse`.
    schedules: tuple[Schedule, ...]
    joins: tuple[Node, ...] = ()  # Kernels that join arrays, and that a group could take only part by part.

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for schedule in self.schedules for kernel in schedule.kernels]
