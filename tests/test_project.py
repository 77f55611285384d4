"""The project as a whole: the manual's examples and links, and the direction of imports."""

import ast
import re
from pathlib import Path

import pytest
from golden_models import model_path

import pymoe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A module imports only from its own part and from earlier levels.
LEVELS = [
    ["_version", "errors", "_kernels", "_runtime", "_quantize"],
    ["system", "progress"],
    ["files"],
    ["kernels", "quantize", "graph", "text"],
    ["blocks", "convert", "schedules"],
    ["models", "hub"],
    ["sources"],
    ["engine", "loading"],
    ["batching", "budget", "ops", "session", "tracing"],
    ["model"],
    ["benchmark", "offload", "parallel", "search", "serve"],
    ["cli"],
    ["__init__", "__main__"],
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/chat-formats.md"])
def test_the_examples_run_as_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    assert examples
    names = {"path": model_path("granitemoe")}
    for example in examples:
        exec(example, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page.name in PAGES[0].read_text("utf-8") or page == PAGES[0]


def test_every_public_name_is_there():
    assert all(getattr(pymoe, name) for name in pymoe.__all__)


def imported_parts(source):
    for node in ast.walk(ast.parse(source.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("pymoe."))


def test_imports_point_one_way():
    backwards = []
    for source in (ROOT / "pymoe").rglob("*.py"):
        own = source.relative_to(ROOT / "pymoe").parts[0].removesuffix(".py")
        wrong = {part for part in imported_parts(source) if part != own and LEVEL_OF[part] >= LEVEL_OF[own]}
        backwards += [f"{source.relative_to(ROOT)} imports {part}" for part in wrong]
    assert backwards == []
