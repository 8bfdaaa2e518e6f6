"""The forward kernel: y = (x - mean) * rstd * scale + bias, where x may first have a residual added.

A program takes one tile of whole rows. Rows too wide for its registers come in segments, and are read twice.
"""

import triton
import triton.language as tl

from fusednorm.kernels.triton_backend.statistics import add_sums, no_sums, row_statistics, standardize, tile_sums
from fusednorm.kernels.triton_backend.tiles import (
    coordinate,
    load,
    load_parameter,
    load_scale,
    plus,
    run_time_sizes,
    store,
)


@triton.jit
def _load_total(
    inputs: tl.tuple, row: tl.tensor, column: tl.tensor, n: tl.tuple, c: tl.constexpr, eviction: tl.constexpr
) -> tl.tuple:
    """What gets normalized: x, or the rounded x + residual."""
    tile = load(inputs[0], c.x, row, column, n, c, eviction)
    if c.residual is not None:
        exact = plus(tile, load(inputs[1], c.residual, row, column, n, c, eviction), c)
        tile = ()
        for i in tl.static_range(c.blocks):
            tile += (exact[i].to(c.normalized_dtype),)
    return tile


@triton.jit
def _held_sums(tile: tl.tuple, shift: tl.tensor, c: tl.constexpr) -> tl.tuple:
    return tile_sums(tile, None, shift, 0, c)


@triton.jit
def _looped_sums(source: tl.tuple, shift: tl.tensor, c: tl.constexpr) -> tl.tuple:
    inputs, row, n = source
    sums = no_sums(c)
    for column in range(0, c.width, c.segment):
        sums = add_sums(sums, tile_sums(_load_total(inputs, row, column, n, c, c.read_again), None, shift, column, c))
    return sums


@triton.jit
def _load_parameters(parameters: tl.tuple, row: tl.tensor, column: tl.tensor, n: tl.tuple, c: tl.constexpr) -> tl.tuple:
    scale = load_scale(parameters[0], row, column, n, c)
    return (scale,) if c.bias is None else (scale, load_parameter(parameters[1], c.bias, row, column, n, c))


@triton.jit
def _store_outputs(
    outputs: tl.tuple,
    x: tl.tuple,
    statistics: tl.tuple,
    parameters: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    n: tl.tuple,
    c: tl.constexpr,
) -> None:
    if c.total is not None:
        store(outputs[1], c.total, row, column, x, n, c)
    xhat = standardize(x, statistics, c)
    y = ()
    for i in tl.static_range(c.blocks):
        value = xhat[i]
        if c.round_before_scale:
            value = value.to(outputs[0].dtype.element_ty).to(c.compute_dtype)
        value *= parameters[0][i]
        if c.bias is not None:
            value += parameters[1][i].to(c.compute_dtype)
        y += (value,)
    store(outputs[0], c.y, row, column, y, n, c)


@triton.jit
def fusednorm_forward(
    row_units: tl.tensor,
    row_programs: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    c: tl.constexpr,
) -> None:
    n = run_time_sizes(row_units, row_programs, c)
    row = coordinate(c.row_programs, n).to(c.row_dtype) * c.tile_rows
    if c.segment >= c.width:
        tile = _load_total((x, residual), row, 0, n, c, c.read_last)
        if c.parameters_first:
            parameters = _load_parameters((scale, bias), row, 0, n, c)
        statistics = row_statistics(_held_sums, tile, c)
        if not c.parameters_first:
            parameters = _load_parameters((scale, bias), row, 0, n, c)
        _store_outputs((y, total), tile, statistics, parameters, row, 0, n, c)
    else:
        statistics = row_statistics(_looped_sums, ((x, residual), row, n), c)
        for column in range(0, c.width, c.segment):
            tile = _load_total((x, residual), row, column, n, c, c.read_last)
            parameters = _load_parameters((scale, bias), row, column, n, c)
            _store_outputs((y, total), tile, statistics, parameters, row, column, n, c)
