"""The shape of the source. tests/native checks the same for the C's calls and headers."""

from graphlib import TopologicalSorter

import grimp

from harness import ROOT

MAX_FILES = 20


def test_no_two_modules_import_each_other_in_a_circle():
    """Imports within functions, and for types alone, count too."""
    graph = grimp.build_graph("perfmapd", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 200


def test_no_folder_of_source_holds_more_than_twenty_files():
    sources = [*ROOT.glob("daemon/**/*.py"), *ROOT.glob("native/**/*.[ch]")]
    folders = [path.parent for path in sources]
    assert {folder for folder in folders if folders.count(folder) > MAX_FILES} == set()
