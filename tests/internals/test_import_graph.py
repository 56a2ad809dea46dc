"""Covers the cycles that import-linter's sibling contract omits: those through an `__init__.py`."""

from graphlib import TopologicalSorter

import grimp


def test_module_import_graph_has_no_cycle():
    graph = grimp.build_graph("sagas", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    TopologicalSorter(imports).prepare()  # Raises `CycleError`, which lists the modules.
