"""Boosted trees as arrays, so that they run in JAX and ONNX with no library of trees. `boosting.py` grows them.

A leaf is a few conditions on a row's columns. The trees' prediction is the sum of the values of the leaves that the row
is in, so it does not matter which tree a leaf came from.
"""

import collections
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from adats_jax.calibrators.methods.adaptive.stack import Predictors
from adats_jax.calibrators.privacy.owners import Owners
from adats_jax.numerics.projection import Features
from adats_jax.runtime.chunks import in_blocks, pad_rows, round_up
from adats_jax.runtime.records import NumpyOrJax, Stored, by_columns, float32, weights_record

LEVELS = 5  # The depth of a tree, and so the conditions of a leaf.
_BLOCK = 1024  # Leaves are padded to a multiple of this, so that refits have the same shapes.
_CHECKED_AT_ONCE = 256  # Leaves, in the test of privacy. It bounds the memory.


@weights_record
class Trees:
    """At each level, a leaf asks that the row be above a cut in one column, or that it not be."""

    columns: Float[Stored, "levels leaves"]
    cuts: Float[Stored, "levels leaves"]
    is_above: Float[Stored, "levels leaves"]
    values: Float[Stored, "leaves outputs"]  # For each class of each task.

    def _meets_condition(self, features: Features, level: int) -> NumpyOrJax:
        tested = features[:, self.columns[level].astype("int32")]
        return (tested > self.cuts[level]) == (self.is_above[level] > 0)

    def is_in_leaf(self, features: Features) -> NumpyOrJax:
        """A yes or no for each row and leaf."""
        conditions = (self._meets_condition(features, level) for level in range(len(self.cuts)))
        return functools.reduce(operator.and_, conditions)

    def predictors(self, features: Features) -> Predictors:
        def sum_of_leaves(block: Features) -> NumpyOrJax:
            return self.is_in_leaf(by_columns(block)).astype("float32") @ self.values

        return {"trees": in_blocks(sum_of_leaves, features)}

    def take(self, leaves: np.ndarray | slice) -> "Trees":
        return Trees(self.columns[:, leaves], self.cuts[:, leaves], self.is_above[:, leaves], self.values[leaves])

    def without_padding(self) -> "Trees":
        with_values = np.flatnonzero(self.values.any(axis=1))
        return self.take(with_values if len(with_values) else slice(1))

    def padded(self) -> "Trees":
        """The same trees, with more leaves whose values are 0."""
        count = round_up(max(1, len(self.values)), _BLOCK)
        columns, cuts, is_above = (
            pad_rows(float32(one).T, count).T for one in (self.columns, self.cuts, self.is_above)
        )
        return Trees(columns, cuts, is_above, pad_rows(float32(self.values), count))


class _Condition(NamedTuple):
    column: int
    cut: float
    is_above: bool


def _leaves(
    node: dict[str, Any], cuts: Sequence[np.ndarray], path: tuple[_Condition, ...] = ()
) -> Iterator[tuple[tuple[_Condition, ...], float]]:
    """The conditions and the value of each leaf under one of LightGBM's nodes."""
    if "leaf_value" in node:
        yield path, node["leaf_value"]
        return
    column = node["split_feature"]
    cut = cuts[column][int(node["threshold"])]  # LightGBM saw only bin numbers. Its 2.5 parts bin 2 from bin 3.
    yield from _leaves(node["left_child"], cuts, (*path, _Condition(column, cut, is_above=False)))
    yield from _leaves(node["right_child"], cuts, (*path, _Condition(column, cut, is_above=True)))


def from_lightgbm(roots: Sequence[dict[str, Any]], cuts: Sequence[np.ndarray], outputs: np.ndarray) -> Trees:
    """From the root of each tree. The trees take turns among the `outputs`, which is true where a class has trees.

    Leaves with the same conditions are merged.
    """
    turns = np.flatnonzero(outputs)
    values: dict[tuple[_Condition, ...], np.ndarray] = collections.defaultdict(lambda: np.zeros(len(outputs)))
    for index, root in enumerate(roots):
        for path, value in _leaves(root, cuts):
            if path:  # A tree that found no cut adds the same to every row, as the stack's bias does.
                conditions = sorted(path)
                repeated = conditions + conditions[-1:] * (LEVELS - len(path))
                values[tuple(repeated)][turns[index % len(turns)]] += value
    columns, cut_values, is_above = float32(list(values)).reshape(-1, LEVELS, 3).T
    return Trees(columns, cut_values, is_above, float32(list(values.values())).reshape(-1, len(outputs)))


def without_small_leaves(trees: Trees, features: np.ndarray, owners: Owners) -> Trees:
    """Drop each leaf whose rows are of too few people for its value to be stored."""
    by_column = np.asfortranarray(features)
    most_rows_of_a_few = owners.most_rows_of_a_few()
    may_store = np.ones(len(trees.values), bool)
    for start in range(0, len(may_store), _CHECKED_AT_ONCE):
        has_row = trees.take(slice(start, start + _CHECKED_AT_ONCE)).is_in_leaf(by_column).T
        small = np.flatnonzero(has_row.sum(axis=1) <= most_rows_of_a_few)
        leaves, rows = np.nonzero(has_row[small])
        may_store[start + small] = owners.take(rows).are_crowds(leaves, len(small))
    return trees.take(may_store)
