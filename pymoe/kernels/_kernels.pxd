from libc.stdint cimport uint8_t

cdef extern from "kernels.h" nogil:
    enum: PM_PACKED, PM_FORMAT_LIMIT, PM_PANEL_ROWS
    ctypedef struct pm_fetching:
        int streams, lead
    ctypedef struct pm_format:
        int block, block_bytes
        void (*dequantize)(const uint8_t *blocks, float *values, size_t count) noexcept nogil
        void (*pack)(const uint8_t *rows, size_t stride, int count, int blocks, uint8_t *panel) noexcept nogil
    ctypedef struct pm_kernels:
        pm_format formats[PM_FORMAT_LIMIT]


cdef class Kernels:
    cdef pm_kernels table
    cdef readonly str name
    cdef pm_fetching way
