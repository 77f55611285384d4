"""llama.cpp's control vectors, written here by the gguf package."""

import gguf
import numpy as np
import pytest
from command_line import error_line, json_output
from golden_models import model_path

import pymoe

MODEL = model_path("qwen3moe")
RUN = "run", MODEL, "--raw", "-p", "the experts", "-n", 16, "--temp", 0, "--ignore-eos", "-t", 1


def write(path, tensors):
    writer = gguf.GGUFWriter(path, "controlvector")
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def model():
    return pymoe.load(MODEL, threads=1)


def test_direction_n_is_added_after_block_n_and_files_add_up(model, tmp_path):
    stream = model.tap([5], "blk.1.out")["blk.1.out"][0]
    a, b, c = (np.random.default_rng(0).normal(size=(3, len(stream))) * stream.std()).astype(np.float32)
    one = write(tmp_path / "one.gguf", {"direction.1": a, "direction.2": b})
    two = write(tmp_path / "a:b.gguf", {"direction.2": c})
    assert np.array_equal(
        model.tap([5], "blk.1.out", add=pymoe.read_control_vector(one, 2))["blk.1.out"][0], stream + 2 * a
    )
    seen = set()
    for flags, add in [
        ((), None),
        (("--control-vector", f"{one},{two}"), {"blk.1.out": a, "blk.2.out": b + c}),
        (("--control-vector-scaled", f"{two}:-2", "--control-vector", one), {"blk.1.out": a, "blk.2.out": b - 2 * c}),
        (("--control-vector", one, "--control-vector-layer-range", 2, -1), {"blk.2.out": b}),
    ]:
        wanted = model.generate("the experts", 16, temperature=0, ignore_eos=True, add=add).tokens
        assert json_output(*RUN, *flags)["tokens"] == wanted
        seen.add(tuple(wanted))
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("tensors", "flags", "message"),
    [
        ({"direction.0": np.ones(4, np.float32)}, (), "has the tensor 'direction.0'"),
        ({"direction.1": np.ones(4, np.float16)}, (), "expected a vector in F32"),
        ({"direction.1": np.ones((2, 4), np.float32)}, (), "expected a vector in F32"),
        ({}, (), "no tensors"),
        ({"direction.1": np.ones(4, np.float32)}, (), "has the shape [4]"),
        ({"direction.9": np.ones(4, np.float32)}, (), "blk.9.out"),
        ({"direction.1": np.ones(4, np.float32)}, ("--control-vector-layer-range", 2, 3), "takes in no direction"),
        ({"direction.1": np.ones(4, np.float32)}, ("--control-vector-scaled", "x"), "expected FILE:SCALE"),
        ({"direction.1": np.ones(4, np.float32)}, ("--control-vector-scaled", "x:nan"), "expected a number"),
        ({"direction.1": np.ones(4, np.float32)}, ("--control-vector", __file__), "cannot read the control vector"),
    ],
)
def test_mistakes_are_one_line(tensors, flags, message, tmp_path):
    assert message in error_line(*RUN, "--control-vector", write(tmp_path / "v.gguf", tensors), *flags)
