"""The tests of kernels and golden models once more, with the C compiled for AArch64 and run by qemu."""

import platform
import sys

import numpy as np
import pytest
from emulation import NEON_CPUS, Guest
from golden_models import CASES, THRESHOLD, distance, expected, model_path
from test_attention import case, test_prefill_matches_and_decoding_gives_the_same_bits  # noqa: F401
from test_formats import test_every_table_entry_is_right, test_formats_of_one_and_two_bits_follow_their_definitions  # noqa: F401
from test_products import (  # noqa: F401
    test_dequantize_equals_the_gguf_package_bit_for_bit,
    test_extreme_codes_do_not_overflow,
    test_nan_is_not_lost_in_quantised_activations,
    test_one_token_reads_nothing_past_whole_panels,
    test_products_match_float64_and_do_not_depend_on_the_batch,
)
from test_reference import quantised, test_odd_sizes_and_other_patterns, test_quantised_weights_meet_int8_activations  # noqa: F401
from toolchains import build_guest, need

import pymoe

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    return build_guest(["aarch64-linux-gnu-gcc"], "aarch64", NEON_CPUS, tmp_path_factory.mktemp("aarch64"))


@pytest.fixture(params=NEON_CPUS)
def isa(request, program, monkeypatch):
    guest = Guest("qemu-aarch64", "-cpu", NEON_CPUS[request.param], program)
    assert guest.isas == list(NEON_CPUS)[: list(NEON_CPUS).index(request.param) + 1]
    guest.take_over(monkeypatch)
    yield request.param
    guest.close()


@pytest.mark.parametrize("name", CASES)
def test_golden_models_match_whole_and_in_pieces(isa, name):
    model, wanted = pymoe.load(model_path(name), threads=2), expected(name)
    whole, session = model.logits(wanted["tokens"]), model.session()
    assert distance(whole, wanted["logits"]) <= THRESHOLD
    assert np.array_equal(session.eval(wanted["tokens"][:5]), whole[4])
    assert np.array_equal(session.eval(wanted["tokens"][5:6]), whole[5])
