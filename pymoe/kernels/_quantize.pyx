"""The border to the quantisers in C."""

from libc.stdint cimport uint8_t

import numpy as np


cdef extern from "quantize/quantize.h" nogil:
    ctypedef enum QuantizeStatus:
        QUANTIZE_DONE

    QuantizeStatus quantize_values(int type, const float *values, size_t count, uint8_t *out)

    enum: ROUGH_DIRECTIONS
    ctypedef struct RoughRow:
        float scale, error

    RoughRow round_roughly(float *values, int count, const float *, const float *, const float *, uint8_t *out)

DIRECTIONS = ROUGH_DIRECTIONS


def encode(int type, const float[:, ::1] blocks, uint8_t[:, ::1] out):
    """[blocks, values] into [blocks, bytes], both of `type`'s widths and not empty. False if a value does not fit."""
    cdef QuantizeStatus status
    cdef const float *values = &blocks[0, 0]
    cdef uint8_t *encoded = &out[0, 0]
    with nogil:
        status = quantize_values(type, values, blocks.shape[0] * blocks.shape[1], encoded)
    return status == QUANTIZE_DONE


def encode_roughly(
    float[:, ::1] rows, const float[::1] factors, const float[:, ::1] directions, const float[:, ::1] amounts,
    uint8_t[:, ::1] out
):
    """`round_roughly` for each row. Returns [rows, 2]: its scale and its error."""
    result = np.empty((rows.shape[0], 2), np.float32)
    cdef float[:, ::1] figures = result
    cdef RoughRow row
    cdef Py_ssize_t i
    with nogil:
        for i in range(rows.shape[0]):
            row = round_roughly(&rows[i, 0], rows.shape[1], &factors[0], &directions[0, 0], &amounts[i, 0], &out[i, 0])
            figures[i, 0], figures[i, 1] = row.scale, row.error
    return result
