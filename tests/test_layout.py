import graphlib
import importlib
import pkgutil
import types

import grimp
import pytest

import qatsync

PACKAGES = [
    name
    for _, name, is_package in pkgutil.walk_packages(qatsync.__path__, "qatsync.")
    if is_package
]


def test_no_imports_form_a_circle():
    """grimp also counts imports inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("qatsync", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    # A circle raises CycleError, which lists its modules.
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("qatsync.formats.reference") < order.index("qatsync.runtime.quantizer")


@pytest.mark.parametrize("package", ["qatsync", *PACKAGES])
def test_no_function_shadows_a_module(package):
    module = importlib.import_module(package)
    children = {name for _, name, _ in pkgutil.iter_modules(module.__path__)}
    names = children & vars(module).keys()
    assert [name for name in names if not isinstance(vars(module)[name], types.ModuleType)] == []
