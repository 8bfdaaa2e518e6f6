"""Finds the products that must not be contracted into a sum, which would see more of their bits than others do."""

import collections
import functools

from fusednorm.kernels.backends.planning.exchanges import Formula
from fusednorm.kernels.ir.values import Value, in_order, is_exact

_LOOKED_THROUGH = ("neg", "select", "named")  # A compiler may move a sum past these.


@functools.lru_cache(maxsize=256)
def kept_whole(formula: Formula) -> frozenset[Value]:
    """The products that are marked as exact, or that are added to something and have another reader too."""
    sums = [term for each in formula.exchanges for term in each.sums]
    roots = [*(term for each in formula.exchanges for term in each.terms), *formula.results]
    values = in_order(roots)
    readers = collections.Counter([*roots, *(each for value in values for each in set(value.arguments))])
    added, shared = set(sums), {value for value, count in readers.items() if count > 1}
    for value in reversed(values):
        is_transparent = value.op in _LOOKED_THROUGH
        if value.op in ("add", "sub") or (value in added and (is_transparent or is_exact(value))):
            added.update(value.arguments)
        if is_exact(value) or (is_transparent and value in shared):
            shared.update(value.arguments)
    return frozenset(value for value in added & shared if value.op == "mul")
