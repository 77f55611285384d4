"""The tests of kernels and models once more, with the C compiled for AArch64 and run by qemu."""

import platform
import sys

import numpy as np
import pytest
import test_attention
import test_reference
import test_references
from emulation import NEON_CPUS, Guest
from golden_models import CASES, distance, expected, model_path, threshold
from test_attention import case  # noqa: F401
from test_formats import (  # noqa: F401
    test_every_table_entry_is_right,
    test_formats_of_one_and_two_bits_follow_their_definitions,
)
from test_products import (  # noqa: F401
    test_dequantize_equals_the_gguf_package_bit_for_bit,
    test_extreme_codes_do_not_overflow,
    test_nan_is_not_lost_in_quantised_activations,
    test_one_token_reads_nothing_past_whole_panels,
    test_products_match_float64_and_do_not_depend_on_the_batch,
)
from test_reference import quantised  # noqa: F401
from test_sparse import test_pools  # noqa: F401
from toolchains import build_guest, need

import pymoe

ATTENTION = [
    ("full", ("i16", "i16")),
    ("sliding", ("f16", "f16")),
    ("chunks", ("i16", "q8_0")),
    ("values in keys", ("q8_0", "q8_0")),
]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"),
]


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    program = build_guest(["aarch64-linux-gnu-gcc"], "aarch64", NEON_CPUS, tmp_path_factory.mktemp("aarch64"))
    started = {isa: Guest("qemu-aarch64", "-cpu", cpu, program) for isa, cpu in NEON_CPUS.items()}
    yield started
    for guest in started.values():
        guest.close()


@pytest.fixture(params=NEON_CPUS)
def isa(request, guests, monkeypatch):
    guests[request.param].take_over(monkeypatch)
    return request.param


def test_each_cpu_offers_its_variant_and_the_plainer_ones(guests):
    assert [guest.isas for guest in guests.values()] == [list(NEON_CPUS)[:count] for count in (1, 2, 3)]


@pytest.mark.parametrize("name", CASES)
def test_golden_models_match_whole_and_in_pieces(isa, name):
    model, wanted = pymoe.load(model_path(name), threads=2), expected(name)
    whole, session = model.logits(wanted["tokens"]), model.session()
    assert distance(whole, wanted["logits"]) <= threshold(name)
    assert np.array_equal(session.eval(wanted["tokens"][:5]), whole[4])
    assert np.array_equal(session.eval(wanted["tokens"][5:6]), whole[5])


@pytest.mark.parametrize("name", test_references.CASES)
def test_further_families_match(isa, name, tmp_path):
    test_references.check(test_references.HERE / name / "model.gguf", name, tmp_path)


@pytest.mark.parametrize("case", ATTENTION, ids=[shape for shape, _ in ATTENTION], indirect=True)
def test_attention_over_several_pages(isa, case):  # noqa: F811
    test_attention.test_prefill_matches_and_decoding_gives_the_same_bits(isa, case)


@pytest.mark.parametrize("name", ["gemma4-moe", "gpt-oss", "deepseek3", "nemotron-puzzle", "qwen35moe"])
def test_rows_of_odd_sizes(isa, name, tmp_path):
    test_reference.test_odd_sizes_and_other_patterns(isa, name, tmp_path)


@pytest.mark.parametrize("quantised", ["gemma4-moe", "deepseek3"], indirect=True)
def test_quantised_models(isa, quantised, monkeypatch):  # noqa: F811
    test_reference.test_quantised_weights_meet_int8_activations(isa, quantised, monkeypatch)
