"""`pymoe graph`."""

import re
import shutil
from xml.etree import ElementTree

import pytest
from golden_models import CASES, model_path

import pymoe
from pymoe.cli.main import main
from pymoe.graph.draw import draw_layer

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def drawn(case, path, *flags):
    assert main(["graph", str(model_path(case)), "-o", str(path), *flags]) == 0
    return path.read_text("utf-8")


@pytest.mark.parametrize("case", CASES)
def test_every_layer_shows_all_its_matrices_and_taps(case):
    model = pymoe.load(model_path(case))
    graph = model._engine().graph
    for layer, k in enumerate(model.schedule):
        dot = draw_layer(graph, layer, k, "title")
        assert all(matrix.name in dot for op in graph.ops if op.layer == layer for matrix in op.matrices)
        assert all(f"→ {name}" in dot for name in graph.names if name.startswith(f"blk.{layer}."))
        assert set(re.findall(r"(op\d+) ->", dot)) <= set(re.findall(r"^  (op\d+) \[", dot, re.MULTILINE))
        assert (f"k = {k} of" in dot) == (layer in graph.mixtures)


def test_llama4_shows_one_expert_per_token_unless_scheduled(tmp_path):
    dot = drawn("llama4", tmp_path / "g.dot")
    assert "k = 1 of 6 experts" in dot and "swiglu: 1 expert per token, weighted" in dot
    assert "blk.1.ffn_up_exps.weight  [6, 32, 64]  BF16" in dot and "[T, 1, 32]" in dot
    assert "k = 3 of 6 experts" in drawn("llama4", tmp_path / "g.dot", "-lec", "3")
    assert "route" not in drawn("llama4", tmp_path / "g.dot", "--layer", "0")


@needs_graphviz
def test_svg_keeps_a_model_s_name_as_text(tmp_path):
    name = '"]; <script> &lt; \\N é\\'
    svg = drawn("gemma4-moe", tmp_path / "g.svg", "--override-kv", f"general.name=str:{name}")
    texts = [node.text for node in ElementTree.fromstring(svg.encode()).iter("{http://www.w3.org/2000/svg}text")]
    assert texts[0].startswith(name) and any(text.startswith("route: k =") for text in texts)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [("g.svg", [], "install graphviz"), ("g.png", [], ".dot or .svg"), ("g.dot", ["--layer", "-1"], "no layer -1")],
)
def test_errors_leave_no_file(tmp_path, monkeypatch, capsys, name, flags, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["graph", str(model_path("llama4")), "-o", str(tmp_path / name), *flags]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
