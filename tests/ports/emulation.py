"""Sends the runtime's work to guest.c under qemu, so that ordinary tests exercise another CPU's kernels.

x86-64 and AArch64 lay structures out alike, so a compiled program needs no translation: only its memory, which the
guest borrows page by page. What the guest changed is copied back when it is done.
"""

import ctypes
import os
import struct
import subprocess
from pathlib import Path

import numpy as np

from pymoe.kernels import _runtime
from pymoe.kernels._kernels import Kernels

# The first two lack the next variant's instructions, so one that slips in ends the guest.
NEON_CPUS = {"neon": "cortex-a53", "neon_dot": "neoverse-n1", "neon_i8mm": "max"}
RUN, DEQUANTIZE = 0, 1
BORROW = 1
PAGE, LOAN_PAGES = 4096, 16
ROOM_TO_GROW = 16 << 30


class Guest:
    def __init__(self, *command):
        self.file = os.memfd_create("loans")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [self.file]}
        for _ in range(20):
            self.process = subprocess.Popen([*command, str(self.file)], **pipes)
            self.isas = self.process.stdout.readline().decode().split()
            assert self.isas, "the guest did not start"
            if _far_apart(os.getpid(), self.process.pid):
                return
            self.process.communicate()
        raise AssertionError("the guest always uses this process's addresses; is address randomisation off?")

    def close(self):
        self.process.communicate()
        os.close(self.file)

    def take_over(self, monkeypatch):
        """Until the patch is undone, no kernel of this process runs."""
        guest = self

        class GuestKernels(Kernels):
            name = guest.isas[-1]

            def dequantize(self, format, blocks, values):
                guest.call(DEQUANTIZE, format, blocks.ctypes.data, values.ctypes.data, values.size, 0)

        class GuestProgram(_runtime.Program):
            def run(self, pool, step, start, stop, keep_sums):
                stage, bad_router = guest.call(RUN, self.address(), step.address(), start, stop, keep_sums)
                return stage, None if bad_router < 0 else bad_router

        kernels = GuestKernels("scalar")  # the table serves only to say which formats there are
        monkeypatch.setattr("pymoe.kernels.isa._kernels_named", lambda name: kernels)
        monkeypatch.setattr(_runtime, "Program", GuestProgram)

    def call(self, *request):
        lent = {}  # by address, each page as it was
        self._send(*request)
        while len(answer := self.process.stdout.read(24)) == 24:
            kind, first, second = struct.unpack("3q", answer)
            if kind != BORROW:
                self._take_back(lent)
                return first, second
            self._send(PAGE if first in lent else self._lend(first, lent))
        raise AssertionError(f"the guest ended with {self.process.wait()}")

    def _send(self, *words):
        os.write(self.process.stdin.fileno(), struct.pack(f"{len(words)}q", *words))

    def _lend(self, start, lent):
        """Some pages from `start` on. The copy stops where readable memory does, so guard pages still guard."""
        pages = next((count for count in range(LOAN_PAGES) if start + count * PAGE in lent), LOAN_PAGES)
        try:
            size = os.pwrite(self.file, _memory(start, pages * PAGE), start)
        except OSError:
            self.process.kill()
            raise AssertionError(f"the guest touched {start:#x}, which is not readable memory") from None
        lent.update((page, os.pread(self.file, PAGE, page)) for page in range(start, start + size, PAGE))
        return size

    def _take_back(self, lent):
        """Only the bytes that changed: their neighbours may belong to the interpreter, which has moved on."""
        for page, before in lent.items():
            if (after := os.pread(self.file, PAGE, page)) != before:
                old, new = np.frombuffer(before, np.uint8), np.frombuffer(after, np.uint8)
                np.copyto(np.frombuffer(_memory(page, PAGE), np.uint8), new, where=old != new)
        os.ftruncate(self.file, 0)


def _memory(start, size):
    return (ctypes.c_char * size).from_address(start)


def _far_apart(*processes):
    """An address that the guest uses for itself would not fault. Stacks and the kernel's pages are never lent."""
    ours, theirs = (
        [
            [int(edge, 16) for edge in line.split()[0].split("-")]
            for line in Path(f"/proc/{process}/maps").read_text().splitlines()
            if "[stack]" not in line and "[v" not in line
        ]
        for process in processes
    )
    return all(end + ROOM_TO_GROW < low or high + ROOM_TO_GROW < start for start, end in ours for low, high in theirs)
