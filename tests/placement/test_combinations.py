"""Packing, a budget, MPI, a draft head, tuning and taps all work together, and change no result."""

import pickle
import sys

import numpy as np
import pytest
from combinations import COMBINATIONS, run
from golden_models import model_path
from test_ranks import HERE, mpiexec, needs_mpi

import pymoe
from pymoe.convert.conversion import convert
from pymoe.kernels.isa import chosen_kernels

each_combination = pytest.mark.parametrize("names", COMBINATIONS[1:], ids="+".join)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """It has a draft head, and weights that can be packed."""
    convert(model_path("glm4moe"), path := tmp_path_factory.mktemp("combinations") / "model.gguf", "Q8_0")
    return path


@pytest.fixture(scope="module")
def plain(path):
    return run(path, ())[0]


@pytest.fixture(scope="module")
def shared(path):
    job = mpiexec("-n", 2, sys.executable, "-m", "mpi4py", HERE / "combinations.py", path, path.with_name("found"))
    assert job.returncode == 0, job.stderr
    return pickle.loads(path.with_name("found").read_bytes())


def assert_plain(outcome, names, plain):
    np.testing.assert_equal(outcome[0], plain)
    assert outcome[1] == tuple(name for name in names if name != "packing" or chosen_kernels().packed_bytes(8, 32, 32))


@each_combination
def test_in_one_process(path, plain, names):
    assert_plain(run(path, names), names, plain)


@needs_mpi
@each_combination
def test_on_two_ranks(shared, names):
    assert_plain(shared[names], names, shared[()][0])


@needs_mpi
def test_two_ranks_differ_from_one_process_only_in_rounding(shared, plain):
    found = shared[()][0]
    np.testing.assert_equal([found["routing"], found["reply"][0]], [plain["routing"], plain["reply"][0]])
    taps = ((found["taps"][name], theirs) for name, theirs in plain["taps"].items())
    for ours, theirs in (found["logits"], plain["logits"]), *taps:
        assert np.abs(ours - theirs).max() <= 0.05 * theirs.std()


@pytest.mark.parametrize("options", [{"distributed": True}, {"prefer_resident": 1}], ids=str)
def test_stored_prefixes_are_refused_where_they_cannot_be_repeated(options, tmp_path):
    with pytest.raises(pymoe.InputError, match="cache_dir cannot be used"):
        pymoe.load(model_path("glm4moe"), cache_dir=tmp_path, **options)
