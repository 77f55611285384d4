"""The kernel tables of the instruction sets that this CPU has."""

from libc.stdint cimport uintptr_t

PACKED, PANEL_ROWS = PM_PACKED, PM_PANEL_ROWS

cdef extern from "kernels.h" nogil:
    const char *pm_isa_name(int isa)
    bint pm_isa_supported(int isa)
    void pm_isa_install(int isa, pm_kernels *kernels)


cdef dict _supported():
    cdef int isa = 0
    found = {}
    while pm_isa_name(isa):
        if pm_isa_supported(isa):
            found[pm_isa_name(isa).decode()] = isa
        isa += 1
    return found


def supported():
    return list(_supported())


cdef class Kernels:
    def __cinit__(self, str name):
        pm_isa_install(_supported()[name], &self.table)
        self.name, self.way = name, pm_fetching(1, 8192)

    @property
    def fetching(self):
        return self.way.streams, self.way.lead

    @fetching.setter
    def fetching(self, way):
        if way[0] not in (1, 2, 4) or way[1] < 0:
            raise ValueError(f"{way} is no way of fetching")
        self.way = pm_fetching(way[0], way[1])

    def handles(self, int format):
        return 0 <= format < PM_PACKED and self.table.formats[format].block > 0

    def packed_bytes(self, int format, size_t rows, size_t columns):
        if not self.handles(format) or not self.table.formats[PM_PACKED + format].pack:
            return 0
        cdef pm_format packed = self.table.formats[PM_PACKED + format]
        return (rows + PM_PANEL_ROWS - 1) // PM_PANEL_ROWS * PM_PANEL_ROWS * (columns // packed.block) * packed.block_bytes

    def pack(self, int format, uintptr_t source, size_t stride, size_t rows, size_t columns, uintptr_t target):
        cdef size_t panel_bytes = self.packed_bytes(format, 1, columns), row = 0
        if not panel_bytes:
            raise ValueError(f"type {format} has no packed layout")
        cdef pm_format packed = self.table.formats[PM_PACKED + format]
        with nogil:
            while row < rows:
                packed.pack(<const uint8_t *>(source + row * stride), stride, min(rows - row, <size_t>PM_PANEL_ROWS),
                            columns // packed.block, <uint8_t *>target)
                row, target = row + PM_PANEL_ROWS, target + panel_bytes

    def dequantize(self, int format, const uint8_t[::1] blocks, float[::1] values):
        if not self.handles(format):
            raise ValueError(f"no kernels for type {format}")
        cdef pm_format kernels = self.table.formats[format]
        if blocks.shape[0] * kernels.block != values.shape[0] * kernels.block_bytes or values.shape[0] % kernels.block:
            raise ValueError("the blocks and the values differ in size")
        if values.shape[0]:
            with nogil:
                kernels.dequantize(&blocks[0], &values[0], values.shape[0])
