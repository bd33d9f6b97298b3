"""The inputs of an exported model, and the nodes that turn a table's columns into the features that `answer` reads."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from adats_jax.calibrators.formats.onnx_graph import ML_DOMAIN, Graph
from adats_jax.inputs.columns import OTHER_CATEGORY, category_key
from adats_jax.inputs.labels import class_of
from adats_jax.inputs.meaning.lone_score import remembered_reading
from adats_jax.inputs.schema import Categories, Schema
from adats_jax.names import MISSING_AS_TEXT


class Scores(NamedTuple):
    """A float32 tensor with a row of scores for each input, and what they are."""

    name: str
    are_probabilities: bool
    lone_class: int | None = None  # If it has one column for two classes, the class of that column.


class Column(NamedTuple):
    """A column of the fit's table. One whose cells were vectors is several features wide."""

    name: str
    width: int
    categories: Categories


def free_name(name: str, taken: Collection[str]) -> str:
    """A name of ours. No two tensors may share one, and the user's columns and inputs keep theirs."""
    return free_name(f"adats_{name}", taken) if name in taken else name


def fitted_lone_class(schema: Schema) -> int | None:
    """The class of the fit's scores, if they were one column."""
    remembered = remembered_reading(None, schema)
    return None if remembered is None or schema.num_classes != 2 else class_of(remembered, schema.class_names)


def table_columns(schema: Schema) -> list[Column]:
    """The table's columns. The features `emb[0]`, `emb[1]` and so on are the one column `emb`."""
    columns: list[Column] = []
    names = schema.feature_names or ()
    for name, categories in zip(names, schema.categories, strict=True):
        last = columns[-1] if columns else None
        first_of_vector = re.fullmatch(r"(.+)\[0\]", name)
        if categories is not None:
            columns.append(Column(name, 1, categories))
        elif last is not None and last.categories is None and name == f"{last.name}[{last.width}]":
            columns[-1] = last._replace(width=last.width + 1)
        elif first_of_vector and first_of_vector[1] not in names:
            columns.append(Column(first_of_vector[1], 1, None))
        else:
            columns.append(Column(name or free_name("unnamed", names), 1, None))
    return columns


def _spellings(category: str) -> Iterator[str]:
    """The usual ways to write a category. ONNX can fold letter case only with a locale, which servers often lack."""
    key = category_key(category)
    cased = category, category.lower(), category.upper(), key, key.upper(), key.title(), key.capitalize()
    for spelling in map("".join, itertools.product(("", " "), cased, ("", " ", "."))):
        yield unicodedata.normalize("NFC", spelling)
        yield unicodedata.normalize("NFD", spelling)


def _codes(graph: Graph, text: str, categories: tuple[str, ...]) -> str:
    """Each row's index among the categories, as `feature_matrix` gives it."""
    codes: dict[str, float] = dict.fromkeys((" ", *sorted(MISSING_AS_TEXT)), np.nan)
    for code, category in enumerate(categories):
        key = category_key(category)
        codes |= {one: float(code) for one in (category, *_spellings(category)) if category_key(one) == key}
    unknown = codes[OTHER_CATEGORY] if OTHER_CATEGORY in categories else np.nan
    table: Any = {"keys_strings": list(codes), "values_floats": list(codes.values()), "default_float": unknown}
    return graph.node("LabelEncoder", text, domain=ML_DOMAIN, **table)


class Inputs:
    """The inputs that an export declares, as they are added."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.declared: list[ValueInfoProto] = []

    def add(self, name: str, width: int, is_text: bool = False, is_read: bool = True) -> str:
        kind = TensorProto.STRING if is_text else TensorProto.FLOAT
        self.declared.append(helper.make_tensor_value_info(name, kind, ["batch" if is_read else None, width]))
        if not is_read:  # An input with a default is optional, so callers may give it or not.
            default = np.full((1, width), "", object) if is_text else np.zeros((1, width), np.float32)
            self.graph.defaults.append(numpy_helper.from_array(default, name))
        return name

    def scores_as_fitted(self, schema: Schema) -> Scores:
        name = "raw_probabilities" if schema.from_probabilities else "logits"
        name = free_name(name, [column.name for column in table_columns(schema)])
        lone_class = fitted_lone_class(schema)
        self.add(name, schema.num_classes if lone_class is None else 1)
        return Scores(name, schema.from_probabilities, lone_class)

    def table(self, schema: Schema, known: Mapping[str, str], is_read: bool = True) -> str:
        """The features, from a tensor for each column. A column that has no `known` tensor becomes an input."""
        parts = []
        for name, width, categories in table_columns(schema):
            tensor = known.get(name) or self.add(name, width, categories is not None, is_read)
            parts.append(tensor if categories is None else _codes(self.graph, tensor, categories))
        return self.graph.node("Concat", *parts, axis=1)
