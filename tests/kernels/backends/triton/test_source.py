"""The generator's text."""

import itertools
import operator

import pytest

from fusednorm.kernels.backends.triton.codegen import source
from fusednorm.kernels.ir.values import Value, placeholder

OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
NUMBERS = {"a": 0.1, "b": 0.7, "c": 1e9 / 3}  # For which even the order of two sums or products shows.


@pytest.mark.parametrize("is_on_the_left", [True, False])
def test_brackets_keep_the_order_of_operations(is_on_the_left):
    def nested(outer, inner, a, b, c):
        return outer(inner(a, b), c) if is_on_the_left else outer(a, inner(b, c))

    given = {placeholder(index): name for index, name in enumerate(NUMBERS)}
    for outer, inner in itertools.product(OPERATIONS, repeat=2):
        formula = nested(*(lambda *terms, op=op: Value(op, *terms) for op in (outer, inner)), *given)
        body = source.Body(given, {}, frozenset())
        body.add([formula])
        text = body.tensor(formula)
        assert eval(text, dict(NUMBERS)) == nested(OPERATIONS[outer], OPERATIONS[inner], *NUMBERS.values()), text
