"""The project as a whole: the manual's examples and links, and the direction of imports."""

import argparse
import ast
import io
import re
import shlex
from functools import cache
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest
from command_line import output
from golden_models import model_path
from live_server import serving

import pymoe
from pymoe.cli.main import COMMANDS

ROOT = Path(__file__).parent.parent
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

# A module imports only from its own part and from earlier levels.
LEVELS = [
    ["_version", "errors", "results"],
    ["system"],
    ["progress", "interrupts", "crew"],
    ["files"],
    ["kernels", "text"],
    ["graph", "chat", "checkpoints"],
    ["models", "schedules"],
    ["adapters"],
    ["convert", "engine"],
    ["vision", "retrieval"],
    ["sources", "generation", "ops", "quality"],
    ["placement", "session", "tracing"],
    ["model"],
    ["loading"],
    ["lm_eval", "offload", "serve", "benchmark"],
    ["cli"],
    ["__init__", "__main__"],
]
#: Whatever runs a model gets it from `load`, so that no setting is known to one loader and not to another.
MAKERS = {"Model": {"pymoe.loading"}, "Placement": {"pymoe.loading"}}
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def with_small_granite(page):
    return (ROOT / page).read_text("utf-8").replace(GRANITE, model_path("granitemoe").as_posix())


def test_a_newcomer_s_commands_run_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    page = with_small_granite("docs/getting-started.md")
    for line in re.findall(r"^pymoe (.*)", page, re.M):
        output(*shlex.split(line))
    assert {path.name for path in tmp_path.iterdir()} == {"tuned.json", "routing.html"}
    route, body = re.search(r"curl http://[\d.:]+(\S+) -d '(.*)'", page).groups()
    with serving("granitemoe") as server:
        assert server.http.post(route, content=body).json()["choices"]


def test_every_environment_variable_is_listed():
    used = {name for path in SOURCES.values() for name in re.findall(r"PYMOE_[A-Z_]+", path.read_text("utf-8"))}
    assert used <= set(re.findall(r"PYMOE_[A-Z_]+", (ROOT / "docs/environment.md").read_text("utf-8")))


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("getting-started", "python", "chat-formats", "prefixes", "study"))],
)
def test_the_examples_run_as_written(page, tmp_path, monkeypatch):
    """A small model of Granite's family stands in for it."""
    monkeypatch.chdir(tmp_path)
    Path("wiki.test.raw").write_text("Tides rise twice a day. " * 3000)
    examples = re.findall(r"```python\n(.*?)```", with_small_granite(page), re.S)
    assert examples
    names = {"path": model_path("granitemoe")}
    for example in examples:
        exec(example, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page.name in PAGES[0].read_text("utf-8") or page == PAGES[0]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_manual_lists_every_command_and_flag(name):
    page, parser = (ROOT / "docs" / "commands.md").read_text("utf-8"), argparse.ArgumentParser(add_help=False)
    import_module(f"pymoe.cli.{name}").add_arguments(parser)
    words = set(re.findall(r"-[\w-]+", page))
    assert f"## `pymoe {name}`" in page
    assert [a.option_strings for a in parser._actions if a.option_strings and not words & {*a.option_strings}] == []


def test_every_public_name_is_there():
    assert all(getattr(pymoe, name) for name in pymoe.__all__)


def imports(tree):
    """Dotted names, within pymoe. One that `pymoe` exports stands for its home."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            homes = pymoe._HOMES if node.module == "pymoe" else {}
            yield from (f"{node.module}.{homes.get(alias.name, alias.name)}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


SOURCES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "pymoe").rglob("*.py")}
TREES = {module: ast.parse(path.read_text("utf-8")) for module, path in SOURCES.items()}
IMPORTS = {module: {name for name in imports(tree) if name.startswith("pymoe.")} for module, tree in TREES.items()}


def test_imports_point_one_way():
    parts = {(module.split(".")[1], name.split(".")[1]) for module, names in IMPORTS.items() for name in names}
    assert [(own, part) for own, part in parts if part != own and LEVEL_OF[part] >= LEVEL_OF[own]] == []


def test_no_modules_import_each_other():
    graph = {module: {*names, *(name.rpartition(".")[0] for name in names)} for module, names in IMPORTS.items()}
    assert set(SOURCES) <= set(TopologicalSorter(graph).static_order())


@cache
def nodes(module, kind):
    return [node for node in ast.walk(TREES[module]) if isinstance(node, kind)]


def attributes(module, of_self):
    return {node.attr for node in nodes(module, ast.Attribute) if (getattr(node.value, "id", "") == "self") == of_self}


@pytest.mark.parametrize("owner", ["pymoe.model", "pymoe.session", "pymoe.engine.engine"])
def test_no_module_reaches_into_a_model(owner):
    private = {node.name for node in nodes(owner, ast.FunctionDef)} | attributes(owner, of_self=True)
    private = {name for name in private if re.match("_[^_]", name)}
    taken = {module: private & attributes(module, of_self=False) for module in SOURCES if module != owner}
    assert {module: names for module, names in taken.items() if names} == {}


@pytest.mark.parametrize(("name", "makers"), MAKERS.items())
def test_models_are_put_together_in_one_place(name, makers):
    calls = ((module, call.func) for module in SOURCES for call in nodes(module, ast.Call))
    assert {module for module, f in calls if name in (getattr(f, "id", ""), getattr(f, "attr", ""))} == makers
