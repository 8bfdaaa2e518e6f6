"""Compiles a traced program for absent GPUs, though it names CPU devices or an abstract mesh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from fusednorm.kernels.compat import jaxprs
from fusednorm.kernels.ir.device import Gpu
from fusednorm.kernels.offline.compiler import devices


class Relocated(NamedTuple):
    program: jax.stages.Lowered
    whole: Sharding  # Of an array that each of the absent GPUs holds.
    shardings: list[Sharding]  # Of its inputs.
    results: list[jax.ShapeDtypeStruct]  # With their shardings, if those were set.


def _without_devices(value: Any, meshes: list[AbstractMesh], single: Sharding) -> Any:
    """A jaxpr or an equation's parameter, with its meshes abstract and `single` for one device. It adds to `meshes`."""
    if isinstance(value, Mesh | AbstractMesh):
        meshes.append(value.abstract_mesh)
        return value.abstract_mesh
    if isinstance(value, NamedSharding):
        return value.update(mesh=_without_devices(value.mesh, meshes, single))
    if isinstance(value, Sharding) and value.num_devices == 1:
        return single
    if type(value) is tuple:
        items = tuple(_without_devices(item, meshes, single) for item in value)
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    if not jaxprs.is_jaxpr(value):
        return value
    old = jaxprs.opened(value)
    new = [_equation_without_devices(equation, meshes, single) for equation in old.eqns]
    is_same = all(a is b for a, b in zip(new, old.eqns, strict=True))
    return value if is_same else jaxprs.with_body(value, new, old.outvars)


def _equation_without_devices(equation: Any, meshes: list[AbstractMesh], single: Sharding) -> Any:
    params = {name: _without_devices(value, meshes, single) for name, value in equation.params.items()}
    if equation.primitive.name == "device_put":
        params["devices"] = tuple(to if isinstance(to, NamedSharding) else None for to in params["devices"])
    is_same = all(params[name] is value for name, value in equation.params.items())
    return equation if is_same else equation.replace(params=params)


def _twin(mesh: Mesh | AbstractMesh, gpu: Gpu) -> Mesh:
    grid = np.reshape(devices(gpu, mesh.size)[: mesh.size], mesh.axis_sizes)
    return Mesh(grid, mesh.axis_names, mesh.axis_types)


def _lower(
    jaxpr: Any, given: Sequence[Sharding | None], results: Sequence[Sharding | None] | None, gpu: Gpu, **options: Any
) -> Relocated:
    """An array with no sharding over several devices is on each of them whole. `options` are those of `jit`."""
    if found := jaxprs.first_callback(jaxpr):
        raise ValueError(
            f"Only a program that never calls back to Python compiles without a GPU, but this has {found}. "
            "Take that out, or use a GPU and real arrays."
        )
    context = jax.sharding.get_abstract_mesh()
    meshes = [sharding.mesh.abstract_mesh for sharding in given if isinstance(sharding, NamedSharding)]
    first = devices(gpu)[0]
    whole: Sharding = jax.sharding.make_single_device_sharding(first)
    jaxpr = _without_devices(jaxpr, meshes, whole)
    largest = max([*meshes, context], key=lambda mesh: mesh.size)
    if largest.size > 1:
        whole = NamedSharding(_twin(largest.update(axis_types=None), gpu), PartitionSpec())

    def placed(sharding: Any) -> Sharding:
        if (
            sharding is None
            or (isinstance(sharding, NamedSharding) and sharding.mesh.empty)
            or sharding.num_devices == 1
        ):
            return whole
        return (
            NamedSharding(_twin(sharding.mesh, gpu), sharding.spec) if isinstance(sharding, NamedSharding) else sharding
        )

    inputs, outputs = list(map(placed, given)), list(map(placed, results or ()))
    options |= {} if results is None else {"out_shardings": outputs}
    # The types keep the meshes that they were traced with, and only `in_shardings` names the new devices.
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(context), jax.default_device(first):
        function = jax.jit(jaxpr_as_fun(jaxpr), in_shardings=inputs, **options)
        lowered = function.trace(*jaxpr.in_avals).lower(lowering_platforms=("cuda",))
    types = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=to) for a, to in zip(jaxpr.out_avals, outputs, strict=False)
    ]
    return Relocated(lowered, whole, inputs, types)


def lower_whole(jaxpr: Any, gpu: Gpu) -> Relocated:
    """A program that takes every input, and whose arrays are sharded as their types or a `shard_map` of them say."""
    given, results = ([aval.sharding for aval in avals] for avals in (jaxpr.in_avals, jaxpr.out_avals))
    for equation in (each for each in jaxprs.opened(jaxpr).eqns if each.primitive.name == "shard_map"):
        for index, var in enumerate(jaxprs.opened(jaxpr).invars):
            specs = (
                spec for atom, spec in zip(equation.invars, equation.params["in_specs"], strict=True) if atom is var
            )
            if (spec := next(specs, None)) and not any(given[index].spec):
                given[index] = NamedSharding(equation.params["mesh"].abstract_mesh, spec)
    return _lower(jaxpr, given, results, gpu, keep_unused=True)


def lower_jaxpr(
    jaxpr: Any, shardings: Sequence[Sharding | None], gpu: Gpu, donated: Sequence[int] = ()
) -> jax.stages.Lowered:
    return _lower(jaxpr, shardings, None, gpu, donate_argnums=donated).program
