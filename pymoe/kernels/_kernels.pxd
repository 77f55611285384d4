from libc.stdint cimport uint8_t

cdef extern from "kernels.h" nogil:
    enum: PM_FORMAT_LIMIT
    ctypedef struct pm_format:
        int block, block_bytes
        void (*dequantize)(const uint8_t *blocks, float *values, size_t count) noexcept nogil
        void *multiply_woven "woven.multiply"
        int woven_rows "woven.rows", lead "woven.lead"
    ctypedef struct pm_kernels:
        pm_format formats[PM_FORMAT_LIMIT]


cdef class Kernels:
    cdef pm_kernels table
    cdef readonly str name
