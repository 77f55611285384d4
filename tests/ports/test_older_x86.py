"""This very build, and the interpreter with it, on emulated CPUs that lack the newer instructions."""

import json
import os
import platform
import sys

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from golden_models import THRESHOLD, distance, expected, model_path
from random_weights import HALF_OFFSETS, random_weights
from test_products import assert_product, inputs
from toolchains import ROOT, need, run

from pymoe import ops

TYPES = [GGMLQuantizationType[name] for name in ("Q4_K", "Q8_0", "IQ3_S", "BF16")]
WORK = """
import json, sys, numpy, pymoe, pymoe.ops
with numpy.load(sys.argv[1]) as arrays:
    given = dict(arrays)
found = {"isa": pymoe.ops.isa(), "logits": pymoe.load(sys.argv[2], threads=2).logits(given.pop("ids")).tolist()}
x = given.pop("x")
found["encoded"] = pymoe.ops.quantize(x, "Q4_K").tolist()
for type, weights in given.items():
    found[type] = [pymoe.ops.mul_mat(weights, type, x[:tokens]).tolist() for tokens in (1, len(x))]
with open(sys.argv[3], "w") as file:
    json.dump(found, file)
"""


def without_subnormals(type):
    """Unlike a real CPU, qemu 7 reads a subnormal F16 as zero while subnormal floats count as zero."""
    data = random_weights(type, (64, 256))
    for offset in HALF_OFFSETS.get(type.name, []):
        data.reshape(-1, GGML_QUANT_SIZES[type][1])[:, offset + 1] |= 0x04
    return data


@pytest.mark.slow
@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")
@pytest.mark.parametrize(("cpu", "best"), [("Nehalem", "scalar"), ("Haswell", "avx2")])
def test_a_golden_model_and_quantised_products(cpu, best, tmp_path):
    need("qemu-x86_64")
    wanted, x = expected("qwen3moe"), inputs(7, 256)
    weights = {type.name: without_subnormals(type) for type in TYPES}
    np.savez(tmp_path / "given.npz", ids=wanted["tokens"], x=x, **weights)
    paths = tmp_path / "given.npz", model_path("qwen3moe"), tmp_path / "found.json"
    environment = os.environ | {"PYMOE_ISA": "", "OPENBLAS_CORETYPE": cpu}  # NumPy's BLAS must suit the CPU too
    run("qemu-x86_64", "-cpu", cpu, sys.executable, "-c", WORK, *paths, cwd=ROOT, env=environment)

    found = json.loads(paths[-1].read_text())
    assert found["isa"] == best
    assert distance(np.array(found["logits"]), wanted["logits"]) <= THRESHOLD
    assert np.array_equal(found["encoded"], ops.quantize(x, "Q4_K"))
    for type in TYPES:
        for product in found[type.name]:
            assert_product(np.array(product), weights[type.name], type, x[: len(product)])
