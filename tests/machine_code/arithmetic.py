"""The instructions that compute one register from others of the same thread. A new one is a line in a table.

Approximate instructions, such as `ex2.approx`, are correctly rounded, unless a test sets their error.
"""

import functools
import operator
import re

import ml_dtypes
import numpy as np

APPROXIMATION_ERROR = 0.0  # Relative. A result of 1 stays exact.
_FLOATS = {"f64": np.float64, "f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_FLOATS |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
TYPES = {f"{kind}{8 * size}": f"{'i' if kind == 's' else 'u'}{size}" for kind in "bus" for size in (1, 2, 4, 8)}
TYPES = {name: np.dtype(dtype) for name, dtype in (TYPES | _FLOATS | {"pred": bool}).items()}
TYPES |= {
    f"{name}x2": np.dtype(f"u{2 * TYPES[name].itemsize}")
    for name in ("f32", "f16", "bf16", "e4m3", "e5m2", "s16", "u16")
}


def _widen(a):
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}")


def _add(a, b):
    """A GPU has one NaN, so threads that add in different orders still agree."""
    total = a + b
    return np.where(total == total, total, np.nan)


def _bits(a):
    return 8 * a.itemsize


def _shift(a, amount):
    return np.minimum(amount, _bits(a)).astype(a.dtype)


def _bit_field(a, start, length):
    spare = _shift(a, _bits(a) - np.minimum(length, _bits(a)))
    return a >> _shift(a, start) << spare >> spare


def _insert_bits(field, base, start, length):
    mask = ~(~np.zeros_like(base) << _shift(base, length)) << _shift(base, start)
    return base & ~mask | field << _shift(base, start) & mask


def _permute(a, b, selector):
    nibbles = selector[:, None] >> np.arange(0, 16, 4, np.uint32)
    picked = np.take_along_axis(np.stack([a, b], 1).view(np.int8), nibbles & 7, 1)
    return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0]


FLOAT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "neg": operator.neg,
    "abs": operator.abs,
    "copysign": lambda sign, a: np.copysign(a, sign),
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "min.xorsign.abs": lambda a, b: np.fmin(abs(a), abs(b)) * np.where(np.signbit(a) ^ np.signbit(b), -1, 1),
    "rcp": lambda a: 1 / a,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
}
INTEGER = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": operator.abs,
    "min": np.minimum,
    "max": np.maximum,
    "mul.lo": operator.mul,
    "mul.hi": lambda a, b: (a.astype(object) * b.astype(object) >> _bits(a)).astype(a.dtype),
    "mul.wide": lambda a, b: _widen(a) * b,
    "mad.lo": lambda a, b, c: a * b + c,
    "mad.wide": lambda a, b, c: _widen(a) * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": lambda a, amount: a << _shift(a, amount),
    "shr": lambda a, amount: a >> _shift(a, amount),
    "shf.l.wrap": lambda low, high, amount: high << amount % 32 | low >> 32 - amount % 32,
    "shf.r.wrap": lambda low, high, amount: low >> amount % 32 | high << 32 - amount % 32,
    "bfe": _bit_field,
    "bfi": _insert_bits,
    "prmt": _permute,
}
ANY_TYPE = {"mov": lambda a: a, "cvta.to.global": lambda a: a, "selp": lambda a, b, first: np.where(first, a, b)}
# The sources that are not of the instruction's own type, by position.
_OTHER_SOURCES = {"shl": {1: "u32"}, "shr": {1: "u32"}, "bfe": {1: "u32", 2: "u32"}, "bfi": {2: "u32", 3: "u32"}}
_OTHER_SOURCES |= {"selp": {2: "pred"}, "setp": {2: "pred"}}
_FLOAT_MODIFIERS = {"rn", "rz", "rm", "rp", "ftz", "sat", "satfinite", "approx", "full"}
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ROUNDED_TOO_FAR = {"rz": lambda rounded, exact: abs(rounded) > abs(exact), "rm": operator.gt, "rp": operator.lt}


def _element(kind):
    return TYPES[kind.removesuffix("x2")]


def _is_float(kind):
    return kind.removesuffix("x2") in _FLOATS


def _flushed(a):
    return np.where(abs(a) < np.finfo(np.float32).tiny, a * 0, a) if a.dtype == np.float32 else a


def _rounded(exact, dtype, modifiers):
    if "sat" in modifiers:
        exact = np.fmin(np.fmax(exact, 0), 1)
    if "satfinite" in modifiers:
        largest = float(ml_dtypes.finfo(dtype).max)
        exact = np.clip(exact, -largest, largest)
    result = exact.astype(dtype)
    for mode in modifiers & _ROUNDED_TOO_FAR.keys():
        toward = np.full_like(result, {"rz": 0, "rm": -np.inf, "rp": np.inf}[mode])
        too_far = _ROUNDED_TOO_FAR[mode](result.astype(exact.dtype), exact)
        result = np.where(too_far, np.nextafter(result, toward), result)
    return _flushed(result) if "ftz" in modifiers else result


def _saturated(a, dtype):
    lowest, highest = np.longdouble(np.iinfo(dtype).min), np.longdouble(np.iinfo(dtype).max)
    return np.clip(np.nan_to_num(a.astype(np.longdouble)), lowest, highest).astype(dtype)


def _exactly(function, kind, source, modifiers):
    """Computes in a wider type, and rounds once. A pair in a register is two elements of the array."""
    wide = np.longdouble if "f64" in (kind, source) or not _is_float(source) else np.float64
    element, source_element, register = _element(kind), _element(source), TYPES[kind]

    def compute(*values):
        values = map(_flushed, values) if "ftz" in modifiers else values
        exact = function(*[value.view(source_element).astype(wide) for value in values])
        if "approx" in modifiers and kind == "f32":
            exact = np.where(exact == 1, exact, exact * (1 + APPROXIMATION_ERROR))
        return (_rounded(exact, element, modifiers) if modifiers - {"rn"} else exact.astype(element)).view(register)

    return compute


def _conversion(modifiers, kind, source):
    whole = [_TO_WHOLE[mode] for mode in modifiers & _TO_WHOLE.keys()]
    if _is_float(kind) and modifiers <= _FLOAT_MODIFIERS | _TO_WHOLE.keys():
        if kind.endswith("x2") and source == "f32":
            return _exactly(lambda high, low: np.stack([low, high], 1).ravel(), kind, source, modifiers)
        if whole or modifiers - {"rn"} or kind.endswith("x2"):
            return _exactly(whole[0] if whole else operator.pos, kind, source, modifiers)
    elif _is_float(source) and whole and modifiers - _TO_WHOLE.keys() <= {"ftz"}:
        return lambda a: _saturated(whole[0](_flushed(a) if "ftz" in modifiers else a), TYPES[kind])
    elif modifiers:
        return None
    return operator.methodcaller("astype", TYPES[kind])


def _comparison(name, kind):
    parts = re.fullmatch(r"setp\.(eq|ne|lt|le|gt|ge|nan|num)(u?)(?:\.(and|or|xor))?(\.ftz)?", name)
    if not parts or kind.endswith("x2"):
        return None
    test, or_unordered, join, flush = parts.groups()

    def compare(a, b, other=None):
        a, b = (_flushed(a), _flushed(b)) if flush else (a, b)
        result = np.full(a.shape, test == "num") if test in ("nan", "num") else getattr(operator, test)(a, b)
        if _is_float(kind):
            result = np.where((a != a) | (b != b), bool(or_unordered) or test == "nan", result)
        return INTEGER[join](result, other) if join else result

    return compare


def _function(parts, kind):
    name = ".".join(parts)
    if parts[0] == "cvt":
        return _conversion(set(parts[1:-1]), parts[-1], kind) if parts[-1] in TYPES else None
    if parts[0] == "setp":
        return _comparison(name, kind)
    if kind in ("s16x2", "u16x2"):
        half = _element(kind)
        return (lambda a, b: INTEGER[name](a.view(half), b.view(half)).view(a.dtype)) if name in INTEGER else None
    if name in ANY_TYPE or not _is_float(kind):
        return (ANY_TYPE | INTEGER).get(name)
    modifiers = _FLOAT_MODIFIERS.intersection(parts)
    name = ".".join(part for part in parts if part not in modifiers)
    if name in ("add", "sub", "mul") and kind in ("f32", "f64") and modifiers <= {"rn"}:
        return (
            _add if name == "add" else FLOAT[name]
        )  # NumPy's own rounding is the same, and most instructions are these.
    return _exactly(FLOAT[name], kind, kind, modifiers) if name in FLOAT else None


@functools.cache
def operation(opcode):
    """The function of its sources, and the dtype of each. None if the opcode or one of its modifiers is unknown."""
    *parts, kind = opcode.split(".")
    if kind not in TYPES or not (function := _function(parts, kind)):
        return None
    others = {2: f"{kind[0]}{2 * int(kind[1:])}"} if "wide" in parts else _OTHER_SOURCES.get(parts[0], {})
    return function, [TYPES[others.get(position, kind)] for position in range(4)]
