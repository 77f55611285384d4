"""The border to the quantisers in C."""

from libc.stdint cimport int8_t, uint8_t, uint16_t

import numpy as np


cdef extern from "quantize/quantize.h" nogil:
    ctypedef enum QuantizeStatus:
        QUANTIZE_DONE

    QuantizeStatus quantize_values(int type, const float *values, size_t count, uint8_t *out)

    enum: ROUGH_DIRECTIONS
    ctypedef struct RoughRow:
        float scale, error

    RoughRow round_roughly(float *values, int count, const float *, const float *, const float *, uint8_t *out)

cdef extern from "quantize/feedback.h" nogil:
    ctypedef struct GridFormat:
        int block, group
        float first, last, first_multiple, last_multiple
        bint is_shifted, is_uneven
    ctypedef struct Rounding:
        size_t rows, stride
        float *values
        const float *targets
        const float *weights
        const float *feedback
        int8_t *levels
        int8_t *multiples
        uint16_t *units

    void round_blocks(const GridFormat *format, const Rounding *job)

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


def round_block(
    shape, float[:, ::1] values, const float[:, ::1] targets, const float[::1] weights, const float[:, ::1] feedback
):
    """`shape` has the fields of `GridFormat`. Returns levels, multiples and units, and leaves errors in `values`."""
    cdef GridFormat f
    f.block, f.group, f.first, f.last, f.first_multiple, f.last_multiple, f.is_shifted, f.is_uneven = shape
    rows = values.shape[0]
    result = np.empty((rows, f.block), "i1"), np.empty((rows, 2, f.block // f.group), "i1"), np.empty((rows, 2), "u2")
    cdef int8_t[:, ::1] levels = result[0]
    cdef int8_t[:, :, ::1] multiples = result[1]
    cdef uint16_t[:, ::1] units = result[2]
    cdef Rounding job
    job.rows, job.stride, job.values, job.targets = rows, f.block, &values[0, 0], &targets[0, 0]
    job.weights, job.feedback = &weights[0], NULL
    if feedback is not None:
        job.feedback = &feedback[0, 0]
    job.levels, job.multiples, job.units = &levels[0, 0], &multiples[0, 0, 0], &units[0, 0]
    with nogil:
        round_blocks(&f, &job)
    return result
