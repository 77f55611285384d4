"""The kernel tables of the instruction sets that this CPU has."""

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
        self.name = name

    def handles(self, int format):
        return 0 <= format < PM_FORMAT_LIMIT and self.table.formats[format].block > 0

    def weaving(self, int format):
        if not self.handles(format) or not self.table.formats[format].multiply_woven:
            return None
        return self.table.formats[format].woven_rows, self.table.formats[format].lead

    def dequantize(self, int format, const uint8_t[::1] blocks, float[::1] values):
        if not self.handles(format):
            raise ValueError(f"no kernels for type {format}")
        cdef pm_format kernels = self.table.formats[format]
        if blocks.shape[0] * kernels.block != values.shape[0] * kernels.block_bytes or values.shape[0] % kernels.block:
            raise ValueError("the blocks and the values differ in size")
        if values.shape[0]:
            with nogil:
                kernels.dequantize(&blocks[0], &values[0], values.shape[0])
