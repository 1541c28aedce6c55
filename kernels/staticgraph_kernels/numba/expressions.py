"""Each elementwise primitive as a Python expression, in the names of `scalars.py`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staticgraph_kernels.elementwise import signs_of_ties

_FUNCTIONS = {
    **{name: name for name in ("floor", "rint", "sqrt", "exp", "expm1", "log", "log1p", "tanh")},
    "sin": "sin", "cos": "cos", "erf": "erf", "arcsin": "asin", "arccos": "acos",
    "arctan": "atan", "arctan2": "atan2", "round_to_bfloat16": "to_bfloat16",
}  # fmt: skip
_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
}  # fmt: skip
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_LOGICAL = {"add": "|", "maximum": "|", "multiply": "&", "minimum": "&"}


def type_name(dtype: str) -> str:
    """Return the type in which values of a dtype are worked on."""
    return {"b1": "boolean", "f2": "float32"}.get(dtype) or np.dtype(dtype).name


def in_memory(dtype: str) -> str:
    return {"b1": "u1", "f2": "u2"}.get(dtype, dtype)


def loaded(element: str, dtype: str) -> str:
    return {"b1": f"{element} != 0", "f2": f"from_half({element})"}.get(dtype, element)


def stored(value: str, dtype: str) -> str:
    return f"to_half(float64({value}))" if dtype == "f2" else value


def literal(value: Any, dtype: str) -> str:
    return repr(bool(value)) if dtype == "b1" else f"{type_name(dtype)}({value!r})"


def from_word(word: str, dtype: str) -> str:
    """Return the value whose bytes a word of the table holds."""
    if dtype in ("f4", "f8"):
        return f"u{type_name('i' + dtype[1])}({word}).view({type_name(dtype)})"
    return loaded(f"{type_name(in_memory(dtype))}({word})", dtype)


def _rounded(value: str, dtype: str) -> str:
    """numba widens integers as it computes, and knows no float16."""
    return f"from_half({stored(value, dtype)})" if dtype == "f2" else f"{type_name(dtype)}({value})"


def cast(x: str, source: str, dtype: str) -> str:
    if source == dtype:
        return x
    if dtype == "b1":
        return f"{x} != 0"
    if source[0] != "f" or dtype[0] == "f":
        return _rounded(x, dtype)
    # Out of range the result is x86's, and never undefined.
    bits = 63 if dtype in ("i8", "u4", "u8") else 31
    whole = f"int64(where(abs({x}) < 2.0**{bits}, float64({x}), -(2.0**{bits})))"
    if dtype == "u8":
        return f"uint64({x}) if 2.0**63 <= {x} < 2.0**64 else uint64({whole})"
    return _rounded(whole, dtype)


def _extremum(op: str, dtype: str, a: str, b: str) -> str:
    beats = ">" if op == "maximum" else "<"
    if dtype[0] != "f":
        return f"where({b} {beats} {a}, {b}, {a})"
    keeps_a, keeps_b = signs_of_ties(op, dtype)
    if keeps_a == keeps_b:  # Then -0 counts as less than 0.
        tie = f"({a} == {b}) & ({type_name(dtype)}(1) / {a} {beats} 0)"
        return f"where(({a} {beats} {b}) | ({a} != {a}) | {tie}, {a}, {b})"
    return f"where(({a} {beats}{'=' * keeps_a} {b}) | ({a} != {a}), {a}, {b})"


def _division(dtype: str, a: str, b: str, is_remainder: bool) -> str:
    if dtype[0] == "u":
        return f"uint64({a}) {'%' if is_remainder else '//'} uint64({b}) if {b} else uint64(0)"
    if dtype[0] == "i":
        return f"signed_divmod(int64({a}), int64({b}))[{is_remainder:d}]"
    return f"float_divmod({a}, {b})[{is_remainder:d}]"


def apply(op: str, dtype: str, source: str, operands: list[str]) -> str:
    """Return an expression of `dtype`. `source` is the dtype of the last operand."""
    a, b = operands[0], operands[-1]
    if op == "cast":
        return cast(a, source, dtype)
    if op == "where":
        return f"where({', '.join(operands)})"
    if op in _COMPARISONS:
        a, b = (f"uint8({x})" if source == "b1" else x for x in (a, b))
        return f"{a} {_COMPARISONS[op]} {b}"
    if dtype == "b1":
        symbol = _LOGICAL.get(op) or _OPERATORS.get(op)
        return f"{a} {symbol} {b}" if symbol else f"{a} ^ True" if op == "invert" else a
    if op in ("maximum", "minimum"):
        return _extremum(op, dtype, a, b)
    if op == "sign":
        one, minus_one, zero = (literal(x, dtype) for x in (1, -(dtype[0] != "u"), 0))
        return f"where({a} > 0, {one}, where({a} < 0, {minus_one}, where({a} == 0, {zero}, {a})))"
    return _rounded(_arithmetic(op, dtype, a, b, operands), dtype)


def _arithmetic(op: str, dtype: str, a: str, b: str, operands: list[str]) -> str:
    if op in _OPERATORS:
        return f"{a} {_OPERATORS[op]} {b}"
    if op in _FUNCTIONS:
        return f"{_FUNCTIONS[op]}({', '.join(operands)})"
    if op in ("floor_divide", "remainder"):
        return _division(dtype, a, b, op == "remainder")
    if op == "uniform":
        bits = np.finfo(dtype).nmant + 1
        return f"int64(mixed({a}) >> uint64({64 - bits})) * {math.ldexp(1, -bits)!r}"
    return {
        "power": f"sqrt({a}) if {b} == 0.5 else power({a}, {b})",
        "negative": f"-{a}" if dtype[0] == "f" else f"{literal(0, dtype)} - {a}",
        "absolute": a if dtype[0] == "u" else f"abs({a})",
        "invert": f"~{a}",
    }[op]
