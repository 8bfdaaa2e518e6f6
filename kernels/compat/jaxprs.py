"""Taking jaxprs apart and putting them together. JAX 0.12 has one class where earlier releases have two."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.interpreters import partial_eval

# The primitives whose jaxprs are simply run, and have no rules of the user's.
PLAIN_CALLS = ("jit", "scan", "while", "cond", "remat2", "checkpoint", "shard_map", "closed_call")
_CALLBACKS = ("debug_print", "debug_callback", "pure_callback", "io_callback")


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def opened(jaxpr: Any) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def with_body(jaxpr: Any, equations: Sequence[JaxprEqn], outputs: Sequence[Any]) -> Any:
    """Of the same kind, with the same inputs, constants and effects."""
    new = opened(jaxpr).replace(eqns=list(equations), outvars=list(outputs))
    return new if isinstance(jaxpr, Jaxpr) else ClosedJaxpr(new, jaxpr.consts)


def with_inner(params: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """An equation's parameters, with each jaxpr among them changed. The same object if none is."""

    def changed(value: Any) -> Any:
        if type(value) is tuple and value and all(map(is_jaxpr, value)):
            new = tuple(map(change, value))
            return value if all(a is b for a, b in zip(new, value, strict=True)) else new
        return change(value) if is_jaxpr(value) else value

    new = {name: changed(value) for name, value in params.items()}
    return params if all(new[name] is value for name, value in params.items()) else new


def is_plain_jit(equation: JaxprEqn) -> bool:
    """A `jit` that says nothing of where or how it runs, and has no effects."""
    if equation.primitive.name != "jit":
        return False
    params, context = equation.params, equation.ctx
    placed = any(type(s).__name__ != "UnspecifiedValue" for s in (*params["in_shardings"], *params["out_shardings"]))
    options = any((*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"]))
    directed = context.xla_metadata or getattr(context, "compute_type", None)
    return not (placed or options or directed or opened(params["jaxpr"]).constvars or equation.effects)


class CustomJvp(NamedTuple):
    name: str
    body: Any
    rule_id: int
    is_simple: bool  # It has one result, and no effects or constants.


def custom_jvp_of(equation: JaxprEqn) -> CustomJvp:
    params, body = equation.params, equation.params["call_jaxpr"]
    is_simple = len(equation.outvars) == 1 and not (equation.effects or params["num_consts"])
    return CustomJvp(opened(body).debug_info.func_name, body, id(params["jvp_jaxpr_fun"]), is_simple)


def called_from(equation: JaxprEqn, call: JaxprEqn, has_own_line: bool) -> JaxprEqn:
    """With its caller's scopes before its own."""
    names = call.source_info.name_stack + equation.source_info.name_stack
    return equation.replace(source_info=(equation if has_own_line else call).source_info.replace(name_stack=names))


def with_scopes(equation: JaxprEqn, scopes: Iterable[str]) -> JaxprEqn:
    names = functools.reduce(lambda stack, scope: stack.extend(scope), scopes, equation.source_info.name_stack)
    return equation.replace(source_info=equation.source_info.replace(name_stack=names))


def on_dead_results(primitive: Any, rule: Callable[[list[bool], JaxprEqn], Any]) -> None:
    """JAX 0.12 passes one more argument before the equation."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def _names(equation: JaxprEqn, kind: str) -> list[str]:
    return [entry.name for entry in equation.source_info.name_stack.stack if type(entry).__name__ == kind]


def scopes_of(equation: JaxprEqn) -> list[str]:
    """From `named_scope`, the outermost first."""
    return _names(equation, "Scope")


def user_frames(equation: JaxprEqn) -> Iterable[Any]:
    """Where it was traced, innermost first, without JAX's own files."""
    from jax._src.source_info_util import user_frames

    return user_frames(equation.source_info.traceback)


def is_backward(equation: JaxprEqn) -> bool:
    return "transpose" in _names(equation, "Transform")


def has_backward(jaxpr: Any) -> bool:
    return any(map(is_backward, equations(jaxpr)))


def equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """All of its equations, and those of the jaxprs inside it."""
    for equation in opened(jaxpr).eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def first_callback(jaxpr: Any) -> str | None:
    """The first operation that calls back to Python, and where it is."""
    for each in equations(jaxpr):
        if each.primitive.name in _CALLBACKS:
            return f"{each.primitive} at {source_info_util.summarize(each.source_info)}"
    return None


def with_constants_first(jaxpr: Any) -> tuple[Any, list[Any]]:
    """The jaxpr with some constants as its first inputs, and those: an outer trace's arrays, and large ones.

    The others stay, as XLA compiles a program with small constants differently.
    """
    constants = list(jaxpr.consts)
    moved = [
        k for k, each in enumerate(constants) if isinstance(each, jax.core.Tracer) or jax.typeof(each).size > 2**16
    ]
    if not moved:
        return jaxpr, []

    def function(given: list[Any], *arrays: jax.Array) -> list[jax.Array]:
        filled = dict(enumerate(constants)) | dict(zip(moved, given, strict=True))
        return jax.core.eval_jaxpr(opened(jaxpr), list(filled.values()), *arrays)

    given = [constants[k] for k in moved]
    return jax.make_jaxpr(function)(given, *jaxpr.in_avals), given


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def key_data_type(aval: Any) -> Any:
    """The type of a random key's data. Any other type stays as it is."""
    return jax.make_jaxpr(jax.random.key_data)(aval).out_avals[0] if _is_key(aval) else aval


def hoisted_constants(lowered: jax.stages.Lowered) -> list[np.ndarray]:
    """The arrays that a function closed over, which JAX 0.12 passes as its first inputs. Its text leaves them out."""
    found = lowered._lowering.const_args  # type: ignore[attr-defined]
    return [np.asarray(jax.random.key_data(each) if _is_key(each) else each) for each in found]


def on_key_data(function: Callable[..., list], avals: Sequence[Any]) -> Callable[..., list]:
    """The function of arrays of those types, where it takes and gives each random key as that key's data."""

    def on_data(*arrays: jax.Array) -> list[jax.Array]:
        pairs = zip(arrays, avals, strict=True)
        results = function(*(jax.random.wrap_key_data(a, impl=t.dtype._impl) if _is_key(t) else a for a, t in pairs))
        return [jax.random.key_data(each) if _is_key(jax.typeof(each)) else each for each in results]

    return on_data


def jit_options(jaxpr: Any) -> tuple[dict[int, Any], set[int]]:
    """The shardings that a `jit` gives the jaxpr's own inputs, by their places, and the places of those it donates.

    If more work follows a `jit`, that is only a helper, and under another `jit` it donates nothing.
    """
    equations = opened(jaxpr).eqns
    places: dict[Any, int] = {var: index for index, var in enumerate(opened(jaxpr).invars)}
    read = {var for equation in equations for var in equation.invars if isinstance(var, Var)}
    shardings, donated = dict[int, Any](), set[int]()
    for equation in (each for each in equations if each.primitive.name == "jit"):
        options = zip(equation.invars, equation.params["in_shardings"], equation.params["donated_invars"], strict=True)
        is_last = read.isdisjoint(equation.outvars)
        for var, sharding, is_donated in (each for each in options if isinstance(each[0], Var) and each[0] in places):
            shardings |= {places[var]: sharding} if isinstance(sharding, jax.sharding.Sharding) else {}
            donated |= {places[var]} if is_donated and is_last else set()
    return shardings, donated


def as_function(equations: Sequence[JaxprEqn], inputs: Sequence[Var], outputs: Sequence[Any]) -> Callable[..., list]:
    effects = frozenset().union(*(equation.effects for equation in equations))
    info = DebugInfo("fusednorm", "region", None, None)
    jaxpr = Jaxpr([], list(inputs), list(outputs), list(equations), effects, info)
    return lambda *arrays: jax.core.eval_jaxpr(jaxpr, [], *arrays)


@contextlib.contextmanager
def as_in_shard_map(mesh: Any, avals: Sequence[Any]) -> Iterator[None]:
    """Traces as inside the `shard_map` that made that mesh's axes manual, for arrays of those types."""
    from jax._src.config import _check_vma
    from jax._src.core import extend_axis_env_nd

    sizes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
    tracking = _check_vma(True) if any(aval.manual_axis_type.varying for aval in avals) else contextlib.nullcontext()
    with jax.sharding.use_abstract_mesh(mesh), extend_axis_env_nd(sizes), tracking:
        yield
