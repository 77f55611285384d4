# The C runtime's declarations.
from libc.stdint cimport int32_t, int64_t, uint8_t

from pymoe.kernels._kernels cimport pm_fetching, pm_kernels

cdef extern from "run.h" nogil:
    enum: PM_OPERANDS, PM_JOURNAL, PM_EARLIER, PM_SPAN, PM_HEAD_LIMIT, PM_ROOM_HEAD, PM_NO_LAYER
    ctypedef struct pm_block:
        pass
    ctypedef struct pm_value:
        size_t offset, stride, step
        int space
    ctypedef struct pm_factors:
        pass
    ctypedef struct pm_matrix:
        const uint8_t *const *slices
        const float *scales
        const float *bias
        size_t stride
        int format, count, rows, columns, homes
        const pm_factors *adapters
        int rank
    ctypedef struct pm_cache_shape:
        int key_width, value_width, key_type, value_type

    ctypedef struct pm_embed_options:
        int boundary
        bint by_position
    ctypedef struct pm_sum_options:
        int width
    ctypedef struct pm_balance_options:
        int rounds
        float epsilon
    ctypedef struct pm_norm_options:
        float divisor, epsilon
        bint centres
    ctypedef struct pm_clamp_options:
        float low, high
    ctypedef struct pm_join_options:
        int first_width
    ctypedef struct pm_apply_options:
        int function
    ctypedef struct pm_rope_options:
        int start, pairs, shift
        bint adjacent
        float magnitude
    ctypedef struct pm_temperature_options:
        float strength, length
        int shift
        bint power
    ctypedef struct pm_matmul_options:
        float cap
    ctypedef struct pm_expert_options:
        int activation
        float limit
        bint quantized, weights_input
    ctypedef struct pm_route_options:
        int trained, groups, groups_used, scoring
        bint groups_by_maximum, renormalize, biases_logits
        float scale
    ctypedef struct pm_cache_place:
        size_t offset
        int group, window
        bint chunked
    ctypedef struct pm_cache_options:
        pm_cache_shape shape
        pm_cache_place place, near
        int kv_heads, stride, picks, segment, raters, own_segment
        bint both_ways
        float scale
    ctypedef struct pm_state_options:
        size_t offset, journal
        int taps, key_heads, key_width
        bint corrects, decay_per_key, keys_alternate

    ctypedef struct pm_op:
        int kind
        bint tail
        int layer, heads, width, max_k
        pm_value operands "in"[PM_OPERANDS]
        pm_value out
        size_t workspace
        pm_matrix matrices[2]
        pm_embed_options embed
        pm_sum_options sum
        pm_balance_options balance
        pm_norm_options norm
        pm_join_options join
        pm_apply_options apply
        pm_clamp_options clamp
        pm_rope_options rope
        pm_temperature_options temperature
        pm_matmul_options matmul
        pm_expert_options expert
        pm_route_options route
        pm_cache_options cache
        pm_state_options state

    ctypedef struct pm_policy:
        pass
    ctypedef struct pm_grid:
        pass
    ctypedef struct pm_sequence:
        const pm_policy *policies
        uint8_t *const *pages
        const char *state_before
        char *state_after
        int replayed, tentative
        int32_t start
        int32_t earlier[PM_EARLIER]
        int adapter, horizon, grid_count
        const pm_grid *grids
    ctypedef struct pm_step:
        int tokens, wanted_count, page_groups
        const int32_t *ids
        const int32_t *positions
        const int32_t *owners
        const int32_t *everyone
        const int32_t *wanted
        const int32_t *output_rows
        const pm_sequence *sequences
        const int32_t *forced
        float *output
        bint keep_sums

    ctypedef struct pm_stage:
        int first, count
        int64_t nanoseconds, serial_nanoseconds, barriers
    ctypedef struct pm_numbering:
        pass
    ctypedef struct pm_program:
        const pm_kernels *kernels
        const pm_op *ops
        pm_stage *stages
        pm_numbering *numberings
        char *arena
        char *rooms
        size_t room_bytes, local_bytes
        int threads, nodes
        pm_fetching fetching
    ctypedef struct pm_progress:
        int stage, bad_router
    ctypedef struct pm_pool:
        pass

    size_t pm_span_bytes(const pm_cache_shape *shape)
    int pm_state_stride(int value_width)
    size_t pm_op_workspace(const pm_op *op, int capacity)
    size_t pm_op_scratch(const pm_op *op)
    int64_t pm_process_id()
    pm_pool *pm_pool_create(int threads, int cores, int nodes)
    void pm_pool_destroy(pm_pool *pool)
    size_t pm_pool_handle(const pm_pool *pool, int thread)
    pm_progress pm_run(const pm_program *program, pm_pool *pool, const pm_step *step, int start, int stop)

cdef extern from "bandwidth.h" nogil:
    enum: PM_READ_ITEM_BYTES
    void pm_fill_memory(pm_pool *pool, uint8_t *memory, int items)
    unsigned long long pm_read_memory(pm_pool *pool, const uint8_t *memory, int items, int streams, int ahead)
