"""Makes a NumPy function of the program that a forced `fuse` gives for an H100, with our kernels in the interpreter.

XLA is stopped once it has scheduled the program, and no kernel is compiled: a forced merge doesn't depend on that.
"""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from fusednorm.kernels import backends
from fusednorm.kernels.backends.planning import noted
from fusednorm.kernels.compat import jaxprs, lowering_rules, staging
from fusednorm.kernels.fuse import hook, marking, naming, records
from fusednorm.kernels.fuse.applying import apply
from fusednorm.kernels.fuse.deciding import decide_with_joins
from fusednorm.kernels.fuse.decisions import Verdict
from fusednorm.kernels.fuse.running.executor import Executor, on_memory
from fusednorm.kernels.fuse.running.on_cpu import Runner
from fusednorm.kernels.fuse.verifying import verify
from fusednorm.kernels.hlo import messages, traffic
from fusednorm.kernels.hlo.program import Node, Program
from fusednorm.kernels.ir.device import H100
from fusednorm.kernels.ir.spec import Spec
from fusednorm.kernels.offline import relocation

_KEPT = 16
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}  # The CPU has no CUB.
_recent: collections.OrderedDict[str, "_Interpreted"] = collections.OrderedDict()  # By the text of their programs.


def _afresh(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in a new thread, which is inside none of the caller's traces. A callback may run in the caller's own."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, function, *arguments).result()


def _kernel(host_functions: Sequence[Runner], node: Node) -> Runner:
    from fusednorm.kernels.backends.triton import interpreter  # Late, as it imports Triton.

    if node.message.target == lowering_rules.HOST_TARGET:  # A layer, or another `fuse`, that is interpreted itself.
        return host_functions[int(node.config)]
    if not (launch := noted.launch_of(traffic.note_on(node))):
        raise backends.UnsupportedError(
            f"interpret=True can't run {node.message.target}, which only a GPU has, at {naming.place(node)}. Put fuse "
            "around the parts of the function before and after it. A Pallas layer runs if it has interpret=True too."
        )
    return on_memory(node, functools.partial(interpreter.run, launch))


class _Interpreted:
    def __init__(self, lowered: relocation.Relocated, host_functions: Sequence[Runner]) -> None:
        scheduled = hook.scheduled(lowered.program, _OPTIONS)
        self.program, decisions = decide_with_joins(*scheduled, judge=lambda build: Verdict())
        verify(self.program, decisions)
        stand_in = messages.Instruction(opcode="custom-call")
        merged = Program(apply(self.program, decisions, lambda build: [stand_in] * len(build.launches)))
        self.records, self._lowered = decisions.records, lowered
        self._executor = Executor(merged, lowered.whole.num_devices, functools.partial(_kernel, host_functions))
        self._lock, self._last = threading.Lock(), (list[bytes](), list[np.ndarray]())

    def __call__(self, constants: Sequence[np.ndarray], *inputs: np.ndarray) -> list[np.ndarray]:
        """Each device of a sharded caller asks for the same whole result, which is worked out once."""
        arrays, shardings = [*constants, *inputs], [*[self._lowered.whole] * len(constants), *self._lowered.shardings]
        with self._lock:
            if (given := [b"", *(np.asarray(array).tobytes() for array in arrays)]) != self._last[0]:
                self._last = given, _afresh(self._executor, arrays, shardings, self._lowered.results)
            return self._last[1]


def _by_itself(jaxpr: Any, function: Callable[..., list], mesh: AbstractMesh) -> Any:
    """A jaxpr of that function of the jaxpr's inputs, with no keys in it, and outside any `shard_map`."""
    inputs, outputs = (list(map(jaxprs.key_data_type, avals)) for avals in (jaxpr.in_avals, jaxpr.out_avals))
    if not mesh.manual_axes:
        return jax.make_jaxpr(jaxprs.on_key_data(function, jaxpr.in_avals))(*inputs)

    def lower_in_place(ctx: Any, values: Sequence[Any]) -> Sequence[Any]:
        with jaxprs.as_in_shard_map(mesh, inputs + outputs):
            return lowering_rules.lower_as(function, jaxpr, ctx, values)

    bare = map(lowering_rules.bare_type, inputs)
    return jax.make_jaxpr(lambda *arrays: staging.stage(lower_in_place, arrays, outputs))(*bare)


def _prepared(jaxpr: Any, spec: Spec, name: str, mesh: AbstractMesh, has_x64: bool) -> tuple[_Interpreted, list]:
    function = marking.marked(jaxpr, dataclasses.replace(spec, implementation="triton", interpret=False), name)
    with (
        jax.sharding.use_abstract_mesh(AbstractMesh((), ()) if mesh.manual_axes else mesh),
        jax.enable_x64(has_x64),
        lowering_rules.keeping_f64([*jaxpr.in_avals, *jaxpr.out_avals]),
        lowering_rules.collecting_host_functions() as host_functions,
    ):
        lowered = relocation.lower_whole(_by_itself(jaxpr, function, mesh), H100)
    text = lowered.program.as_text(debug_info=True)
    found = _recent.pop(text, None) or _Interpreted(lowered, host_functions)
    if not host_functions:  # The text does not say what those do.
        _recent[text] = found
    while len(_recent) > _KEPT:
        _recent.popitem(last=False)
    return found, jaxprs.hoisted_constants(lowered.program)


def host_function(jaxpr: Any, spec: Spec, name: str) -> Callable[..., list[np.ndarray]]:
    """A function of the jaxpr's inputs, with its keys as their data. It logs the pass's decisions."""
    found, constants = _afresh(
        _prepared, jaxpr, spec, name, jax.sharding.get_abstract_mesh(), jax.config.jax_enable_x64
    )
    records.log(found.program, found.records, is_interpreted=True)
    return functools.partial(found, constants)
