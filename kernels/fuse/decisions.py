"""What `decide` gives, `verify` checks and `apply` carries out. It names XLA's instructions, and none of the search."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from fusednorm.kernels.backends.planning import tuning
from fusednorm.kernels.backends.triton import launches
from fusednorm.kernels.backends.triton.launches import Launch
from fusednorm.kernels.backends.triton.plans import Plan
from fusednorm.kernels.fuse.records import Record
from fusednorm.kernels.hlo.program import Computation, Index, Node, Type
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.ir.spec import Call, Spec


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
    def is_forced(self) -> bool:
        return self.call.spec.needs_kernel


@functools.lru_cache(maxsize=1024)
def _launches(build: Build) -> list[Launch]:
    return launches.describe(*build)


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


class Output(NamedTuple):
    """An array of XLA's program that a kernel of ours now writes."""

    origin: Node
    place: Index  # In the origin's result.
    type: Type
    overwrites: str | None = None  # The input whose memory it takes.
    partial: Partial | None = None
    is_refitted: bool = False  # It is a layer's partial sums, of which our kernel leaves another number.


class Start(NamedTuple):
    """Where a dynamic slice starts, which a tiny kernel of XLA's is to work out just before ours."""

    place: Node  # In one of the fusions that ours replaces.
    inputs: Mapping[Node, str]  # For each of that fusion's parameters that it needs, the name among the kernel's.


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    build: Build
    replaced: tuple[Node, ...]
    inputs: Mapping[str, Node]  # By the names of the call's operands.
    outputs: Mapping[str, Output]
    moved_bytes: tuple[int, ...]  # By each launch.
    subject: Node  # A profile gives the kernel this instruction's name and line.
    starts: Mapping[str, Start] = dataclasses.field(default_factory=dict)  # By the names of the call's operands.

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
