"""Entries of llama.cpp's importance matrices find their tensors, however the two files group and fuse them."""

import numpy as np
import pytest
from small_models import pending

from pymoe.checkpoints.weight import constant
from pymoe.convert.conversion import Conversion
from pymoe.convert.imatrix import ImportanceFile
from pymoe.errors import InputError
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import write_gguf

pytestmark = pytest.mark.filterwarnings("ignore:.*has no entries")


def imatrix(folder, kind, sums):
    name = f"blk.0.{kind}.weight"
    tensors = {f"{name}.in_sum2": pending(np.float32(sums)), f"{name}.counts": pending(np.float32([[1e6]]))}
    write_gguf(folder / "imatrix.gguf", {"general.type": "imatrix"}, tensors)
    return folder / "imatrix.gguf"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("ffn_gate_up_exps", "ffn_up_exps"), ("ffn_gate_exps", "ffn_gate_up_exps"), ("attn_qkv", "attn_v")],
)
def test_fused_and_separate_matrices_share_their_entries(tmp_path, theirs, ours):
    sums, name = np.arange(1, 33)[None] * 1e6, f"blk.0.{ours}.weight"
    weights = dict.fromkeys([name, "blk.0.attn_output.weight"], constant(np.zeros((4, 32))))
    file = ImportanceFile(imatrix(tmp_path, theirs, sums), weights)
    np.testing.assert_allclose(file(name, 0).weights, np.arange(1, 33), rtol=1e-3)
    with pytest.warns(match=r"no entries for attn_output\.weight \(1\);"):
        file.warn_of_missing(weights)


def test_each_group_of_rows_is_rounded_by_its_own_sums(tmp_path):
    values, name = np.random.default_rng(0).standard_normal((8, 64), np.float32), "blk.0.attn_output_a.weight"
    write_gguf(tmp_path / "m.gguf", {"general.architecture": "llama", "llama.block_count": 1}, {name: pending(values)})
    conversion, sums = (
        Conversion(tmp_path / "m.gguf", "Q4_0", 1, False),
        np.random.default_rng(1).lognormal(9, 3, (2, 64)),
    )

    def rounded(sums):
        conversion.write(tmp_path / "out", ImportanceFile(imatrix(tmp_path, "attn_output_a", sums), conversion.weights))
        return ModelFile(tmp_path / "out").tensors[name].data

    both, first, second = rounded(sums), rounded(sums[:1]), rounded(sums[1:])
    assert np.array_equal(both, np.concatenate([first[:4], second[4:]])) and not np.array_equal(first, second)
    with pytest.raises(InputError, match="another model"):
        rounded(np.ones((3, 64)))
