"""What every operating system must give."""

import os
import struct

import numpy as np
import pytest

from pymoe import system
from pymoe.crew import Crew


def test_the_machine_is_described():
    assert 1 <= system.default_threads() <= system.cpu_limit() <= os.cpu_count()
    assert system.available_memory() > 100 << 20 and system.cpu_name() and system.user_cache_folder().is_absolute()


@pytest.mark.parametrize("uncached", [False, True])
def test_threads_read_one_file_at_their_own_places(uncached, tmp_path):
    content = np.random.default_rng(0).bytes(64 << 16)
    (path := tmp_path / "é 東京").write_bytes(content)
    descriptor, memory = system.open_for_reads(path, uncached), system.reserve(len(content)).reshape(64, -1)
    with Crew(4) as threads:
        counts = list(threads.map(lambda at: system.read_at(descriptor, memory[at], at << 16), range(64)))
    assert counts == [1 << 16] * 64 and memory.tobytes() == content
    assert system.read_at(descriptor, memory[0], len(content)) == 0
    os.close(descriptor)
    with pytest.raises(FileNotFoundError):
        system.open_for_reads(tmp_path / "missing", uncached)


def test_a_file_grows_with_zeros(tmp_path):
    with (tmp_path / "file").open("w+b") as file:
        file.write(b"ab")
        system.extend_sparsely(file, 5)
    assert (tmp_path / "file").read_bytes() == b"ab\0\0\0"


@pytest.mark.parametrize(("kinds", "fastest"), [([0] * 4, 4), ([1] * 6 + [0] * 8, 6), ([0, 2, 1, 2], 2), ([], 0)])
def test_windows_efficiency_cores_are_left_out(kinds, fastest):
    assert system.fastest_cores(b"".join(struct.pack("<IIBB38x", 0, 48, 1, kind) for kind in kinds)) == fastest
