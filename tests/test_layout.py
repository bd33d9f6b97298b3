"""The package is laid out as CONTRIBUTING.md says."""

import graphlib
import re

import grimp

from tests.classifiers import ROOT

PACKAGE = ROOT / "adats_jax"
GUIDE = (ROOT / "CONTRIBUTING.md").read_text()


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("adats_jax", cache_dir=None, exclude_type_checking_imports=True)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)  # A circle raises an error.


def test_each_file_that_the_guide_names_exists():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", GUIDE)
    assert [path for path in named if not (PACKAGE / path).exists() and not (ROOT / path).exists()] == []


def test_each_function_of_a_step_is_in_the_file_that_the_guide_gives():
    steps = re.findall(r"^\|.*\| (`[\w.`, ]+`) \| (`.*\.py`) \|$", GUIDE, re.M)
    assert len(steps) > 20
    for functions, files in steps:
        source = "".join((PACKAGE / path).read_text() for path in re.findall(r"`(.*?)`", files))
        for name in re.findall(r"\w+", functions):
            assert re.search(rf"(def|class) {name}\b", source), name
