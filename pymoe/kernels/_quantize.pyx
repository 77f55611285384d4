"""The border to the quantisers in C."""

from libc.stdint cimport uint8_t


cdef extern from "quantize/quantize.h" nogil:
    ctypedef enum QuantizeStatus:
        QUANTIZE_DONE

    QuantizeStatus quantize_values(int type, const float *values, size_t count, uint8_t *out)


def encode(int type, const float[:, ::1] blocks, uint8_t[:, ::1] out):
    """[blocks, values] into [blocks, bytes], both of `type`'s widths and not empty. False if a value does not fit."""
    cdef QuantizeStatus status
    cdef const float *values = &blocks[0, 0]
    cdef uint8_t *encoded = &out[0, 0]
    with nogil:
        status = quantize_values(type, values, blocks.shape[0] * blocks.shape[1], encoded)
    return status == QUANTIZE_DONE
