"""Lists, dictionaries and vectors in a cell, as JSON, Python, NumPy and Spark write them. Nothing is ever run."""

import ast
import contextlib
import json
import re
from typing import Any

import numpy as np

from adats_jax.limits import MAX_COLUMNS

_MAX_LITERAL = 2**20  # Of a cell in Python's notation, whose parser takes some hundred bytes for each character.
_START = re.compile(r"\s*([\[{]|\([-\d.e]+,[ \[]|[\w.]+\((\[|\w+[=,]))")
_NUMPY_SCALAR = re.compile(r"np\.(?:float|u?int)\d+\(([^()]*)\)")
_ARRAY_TYPES = ("array", "Array", "tensor", "DenseVector", "np.str_")
# A text or a closing bracket, and any space that stands for a comma after it, as in NumPy's arrays.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[]})])(\s++(?=['"{[]))?""")


def _value(node: Any) -> Any:
    match node:
        case ast.List() | ast.Tuple():
            return list(map(_value, node.elts))
        case ast.Dict():
            return dict(zip(map(_value, node.keys), map(_value, node.values), strict=True))
        case ast.Name(id="inf" | "nan"):
            return float(node.id)
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.Call(func=ast.Name(), args=[]):  # Such as Logprob(logprob=-0.1, rank=1, decoded_token='A').
            return {keyword.arg: _value(keyword.value) for keyword in node.keywords}
        case ast.Call(args=[content]) if ast.unparse(node.func) in _ARRAY_TYPES:
            return _value(content)
        case ast.Call(func=ast.Name(id="SparseVector"), args=[size, ast.Dict() as entries]):
            return [_value(size), list(map(_value, entries.keys)), list(map(_value, entries.values))]
    return ast.literal_eval(node)


def is_literal(cell: Any) -> bool:
    return isinstance(cell, str) and _START.match(cell) is not None


def parse_literal(cell: Any) -> Any:
    """Any other cell is left as it is."""
    if not is_literal(cell):
        return cell
    text = _NUMPY_SCALAR.sub(r"\1", cell.strip())
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError):
        return list(map(float, text.removeprefix("[").removesuffix("]").replace(",", " ").split()))
    if len(text) < _MAX_LITERAL:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with_commas = _ITEM.sub(lambda item: f"{item[1]}," if item[2] else item[1], text)
            return _value(ast.parse(with_commas, mode="eval").body)
    return cell


def parse_vector(cell: Any) -> np.ndarray:
    """A list of numbers, or Spark's vector. Raises a `ValueError` whose message completes "the cell ..."."""
    value = parse_literal(cell)
    with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):
        if isinstance(value, dict):
            is_sparse = value.get("indices") is not None
            value = [value["size"], value["indices"], value["values"]] if is_sparse else value["values"]
        match value:
            case [size, list(indices), list(values)] if max(indices, default=0) < size <= MAX_COLUMNS:
                return np.bincount(np.array(indices, int), np.array(values, float), int(size))
            case [list() as values] | (list() as values):
                if (vector := np.array(values, np.float64)).ndim == 1:
                    return vector
    raise ValueError(f"is {str(cell)[:40]!r}, which is not a number or a vector of numbers")
