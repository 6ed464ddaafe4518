"""The source's layout against what docs/architecture.md says of it."""

import ast
import re
import subprocess
import sys
from collections import Counter

from tests.support.harness import ROOT

PACKAGES = {
    name: next((ROOT / name).glob("meshcoord*"))
    for name in ("agent", "client", "common", "coordinator", "hooks", "protos")
}
MODULES = [file for package in PACKAGES.values() for file in package.rglob("*.py")]


def test_no_folder_has_more_than_16_modules():
    written = (file for file in MODULES if "_pb2" not in file.name and file.stem != "__init__")
    sizes = Counter(file.parent for file in written)
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}


def test_every_module_says_what_it_is():
    ours = [file for file in MODULES if "_pb2" not in file.name]
    assert [file for file in ours if not ast.get_docstring(ast.parse(file.read_text()))] == []


def test_every_file_that_the_architecture_names_is_there():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    known = [str(file) for file in (*MODULES, *ROOT.glob("tests/**/*.py"))]
    assert len(named) > 10
    assert [name for name in named if not any(f.endswith(f"/{name}") for f in known)] == []


def test_the_code_in_every_worker_keeps_to_the_standard_library_and_itself():
    def imported_in(folder):
        modules = (ast.parse(file.read_text()) for file in folder.rglob("*.py"))
        for node in (node for module in modules for node in module.body):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]

    assert set(imported_in(PACKAGES["hooks"])) - sys.stdlib_module_names == {"meshcoord_hooks"}
    show = "import sys; old = set(sys.modules); import meshcoord_agent.warm.template"
    show += "; print(*sys.modules.keys() - old)"
    loaded = subprocess.check_output([sys.executable, "-c", show], text=True).split()
    in_template = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert in_template == {"meshcoord_agent", "meshcoord_hooks"}
