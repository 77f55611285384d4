"""Mixes of formats, GGUF to GGUF, and the command."""

import tracemalloc

import gguf
import numpy as np
import pytest
from golden_checkpoints import GOLDEN, unpack_checkpoint

from pymoe.checkpoints.weight import F32, Weight
from pymoe.cli.main import main
from pymoe.convert.conversion import convert
from pymoe.convert.recipes import RECIPES, choose_formats
from pymoe.errors import ModelError
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import PendingTensor, write_gguf


def values_of(tensor):
    return gguf.dequantize(tensor.data, gguf.GGMLQuantizationType(tensor.format.id))


def write_matrix(path, values):
    matrix = PendingTensor(F32, values.shape, lambda: [values])
    write_gguf(path, {"general.architecture": "llama", "llama.block_count": 1}, {"blk.0.attn_q.weight": matrix})
    return path


def formats(type, shapes, blocks=16, experts=32):
    weights = {name: Weight(F32, shape, None) for name, shape in shapes.items()}
    return [format.name for format in choose_formats(RECIPES[type], weights, blocks, experts).values()]


def test_half_the_layers_get_more_bits():
    chosen = formats("Q4_K_M", {f"blk.{layer}.ffn_down_exps.weight": (32, 8, 512) for layer in range(16)})
    assert [layer for layer, name in enumerate(chosen) if name == "Q6_K"] == [0, 1, 4, 7, 10, 13, 14, 15]
    assert set(chosen) == {"Q4_K", "Q6_K"}


def test_rows_that_do_not_fit_a_block_get_the_next_best_format():
    shapes = {"blk.0.ffn_down.weight": (8, 704), "blk.2.ffn_down.weight": (8, 704), "blk.2.attn_q.weight": (8, 40)}
    assert formats("Q4_K_M", shapes) == ["Q8_0", "Q5_0", "F16"]
    assert formats("Q5_K_M", shapes) == ["Q8_0", "Q5_1", "F16"]


def test_heads_routers_and_small_tensors():
    names = ["token_embd.weight", "output.weight", "blk.0.ffn_gate_inp.weight", "blk.0.ffn_up_exps.bias"]
    shapes = dict.fromkeys(names, (8, 256))
    assert formats("Q4_0", shapes) == ["Q4_0", "Q6_K", "F32", "F32"]
    assert formats("Q4_0", {"token_embd.weight": (8, 256)}) == ["Q6_K"]
    attention = {f"blk.0.attn_{name}.weight": (8, 256) for name in ("q", "k", "v", "output")}
    assert formats("Q4_K_M", attention, experts=8) == ["Q4_K", "Q8_0", "Q8_0", "Q5_K"]


@pytest.mark.parametrize("type", RECIPES)
def test_a_checkpoint_and_its_gguf_give_the_same_weights(type, tmp_path):
    original = ModelFile(GOLDEN / "granitemoe" / "model.gguf")
    convert(unpack_checkpoint("granitemoe", tmp_path), tmp_path / "a.gguf", type, threads=1)
    convert(original.path, tmp_path / "b.gguf", type.lower(), threads=3)
    first, second = ModelFile(tmp_path / "a.gguf"), ModelFile(tmp_path / "b.gguf")
    assert second.metadata["general.file_type"] == gguf.LlamaFileType["ALL_F32" if type == "F32" else f"MOSTLY_{type}"]
    for name, tensor in original.tensors.items():
        assert np.array_equal(first.tensors[name].data, second.tensors[name].data)
        assert np.linalg.norm(values_of(first.tensors[name]) - values_of(tensor)) < 0.1 * np.linalg.norm(
            values_of(tensor)
        )


@pytest.mark.parametrize("case", ["granitemoe", "gpt-oss-mxfp4"])
def test_quantised_files_can_be_widened_again(case, tmp_path):
    convert(GOLDEN / case / "model.gguf", tmp_path / "narrow.gguf", "Q4_0")
    convert(tmp_path / "narrow.gguf", tmp_path / "wide.gguf", "F32")
    narrow, wide = ModelFile(tmp_path / "narrow.gguf").tensors, ModelFile(tmp_path / "wide.gguf").tensors
    for name, tensor in narrow.items():
        assert np.array_equal(wide[name].data.view("<f4"), values_of(tensor))


def test_a_large_tensor_passes_in_pieces_and_may_replace_its_source(tmp_path):
    values = np.random.default_rng(0).standard_normal((16001, 1024), np.float32)
    path = write_matrix(tmp_path / "m.gguf", values)
    tracemalloc.start()
    convert(path, path, "BF16", threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 4
    assert np.allclose(values_of(ModelFile(path).tensors["blk.0.attn_q.weight"]), values, rtol=2**-8, atol=0)


@pytest.mark.parametrize(("value", "type"), [(np.nan, "Q4_K_M"), (1e6, "F16")])
def test_a_value_that_does_not_fit_names_its_tensor_and_leaves_nothing(value, type, tmp_path):
    path = write_matrix(tmp_path / "m.gguf", np.full((2, 256), value, np.float32))
    with pytest.raises(ModelError, match=r"blk\.0\.attn_q\.weight: \w+ cannot hold"):
        convert(path, tmp_path / "out.gguf", type)
    assert list(tmp_path.iterdir()) == [path]


def test_command(tmp_path, capsys):
    folder, out = unpack_checkpoint("llama", tmp_path / "моя модель"), tmp_path / "out.gguf"
    assert main(["convert", str(folder), "-o", str(out), "--type", "q8_0"]) == 0
    assert ModelFile(out).tensors["output.weight"].format.name == "Q8_0"
    assert ModelFile(out).metadata["general.name"] == "моя модель"
    assert capsys.readouterr().out == ""
    assert main(["convert", str(folder), "-o", str(tmp_path / "absent" / "out.gguf")]) == 1
    assert "cannot write" in capsys.readouterr().err
