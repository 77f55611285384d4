"""The border to the C runtime. Addresses arrive as integers: callers keep what they point at alive."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int32_t, int64_t, uint8_t, uintptr_t

from pymoe.kernels._kernels cimport Kernels
from pymoe.kernels._plan cimport *

SPAN, HEAD_LIMIT, ROOM_HEAD, BLOCK_BYTES = PM_SPAN, PM_HEAD_LIMIT, PM_ROOM_HEAD, sizeof(pm_block)
JOURNAL, EARLIER = PM_JOURNAL, PM_EARLIER

# Python gets this as an enumeration, with the values that C gives it.
cdef extern from "run.h":
    cpdef enum Kind "pm_op_kind":
        EMBED "PM_EMBED", NORM "PM_NORM", ADD "PM_ADD", MULTIPLY "PM_MULTIPLY", SCALE "PM_SCALE", APPLY "PM_APPLY"
        JOIN "PM_JOIN", QUANTIZE "PM_QUANTIZE", ANGLES "PM_ANGLES", ROPE "PM_ROPE", TEMPERATURE "PM_TEMPERATURE"
        ROUTE "PM_ROUTE", STORE "PM_STORE", MATMUL "PM_MATMUL", GLU "PM_GLU", DOWN "PM_DOWN", ATTEND "PM_ATTEND"
        CLAMP "PM_CLAMP", SUM "PM_SUM", BALANCE "PM_BALANCE", POOL "PM_POOL", RANK "PM_RANK"
        CONV "PM_CONV", SCAN "PM_SCAN", CONSTANT "PM_GIVEN", INPUT "PM_INPUT"

cdef extern from "run.h":
    enum:
        PM_CONSTANT, PM_ARENA, PM_LOCAL, PM_OUTPUT, PM_SILU, PM_GELU, PM_SIGMOID, PM_SOFTPLUS, PM_EXP, PM_ROOT
        PM_EXACT_GELU, PM_GELU_ALONE, PM_EXACT_GELU_ALONE
        PM_CLAMPED_GLU, PM_SOFT_GLU, PM_BY_SOFTMAX, PM_BY_SIGMOID, PM_BY_SQRT_SOFTPLUS
        PM_SWIGLU, PM_GEGLU, PM_SHIFTED_GLU, PM_SQUARED_RELU, PM_CACHE_I16, PM_CACHE_F16, PM_CACHE_Q8_0, PM_CACHE_KEYS

cdef dict SPACES = {"constant": PM_CONSTANT, "arena": PM_ARENA, "local": PM_LOCAL, "output": PM_OUTPUT}
cdef dict FUNCTIONS = {
    "silu": PM_SILU, "gelu": PM_GELU, "sigmoid": PM_SIGMOID, "softplus": PM_SOFTPLUS, "exp": PM_EXP, "root": PM_ROOT,
    "exact_gelu": PM_EXACT_GELU}
cdef dict SCORINGS = {"softmax": PM_BY_SOFTMAX, "sigmoid": PM_BY_SIGMOID, "sqrt_softplus": PM_BY_SQRT_SOFTPLUS}
cdef dict ACTIVATIONS = {
    "swiglu": PM_SWIGLU, "geglu": PM_GEGLU, "shifted_glu": PM_SHIFTED_GLU, "squared_relu": PM_SQUARED_RELU,
    "clamped_glu": PM_CLAMPED_GLU, "soft_glu": PM_SOFT_GLU, "gelu": PM_GELU_ALONE, "exact_gelu": PM_EXACT_GELU_ALONE}
cdef dict CACHE_TYPES = {"i16": PM_CACHE_I16, "f16": PM_CACHE_F16, "q8_0": PM_CACHE_Q8_0, "keys": PM_CACHE_KEYS}


cdef void *allocate(size_t count, size_t size) except NULL:
    cdef void *memory = PyMem_Calloc(count + 1, size)
    if not memory:
        raise MemoryError()
    return memory


cdef pm_cache_shape cache_shape(tuple shape):
    return pm_cache_shape(shape[0], shape[1], CACHE_TYPES[shape[2]], CACHE_TYPES[shape[3]])


cdef pm_value value_at(place):
    return pm_value(place[1], place[2], place[3], SPACES[place[0]])


def address(array):
    if array is None:
        return 0
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef uintptr_t start = <uintptr_t>view.buf
    PyBuffer_Release(&view)
    return start


cdef extern from "ops/largest.h":
    int select_largest(const float *values, int count, int most, int32_t *order)

cdef enum:
    LEADERS = 128
MOST_LEADERS = LEADERS


def leaders(const float[::1] values, int count):
    if not 0 < count <= LEADERS:
        raise ValueError(f"cannot keep {count} leaders")
    cdef int32_t order[LEADERS]
    cdef int found = select_largest(&values[0], values.shape[0], count, order) if values.shape[0] else 0
    return [(order[place], values[order[place]]) for place in range(found)]


def span_bytes(tuple shape):
    cdef pm_cache_shape converted = cache_shape(shape)
    return pm_span_bytes(&converted)


def state_stride(int value_width):
    return pm_state_stride(value_width)


cdef class Op:
    cdef pm_op op

    def __cinit__(self, Kind kind, dict options, list matrices, int layer, int heads, int width, int max_k, bint tail):
        self.op.kind, self.op.tail, self.op.layer = kind, tail, layer
        self.op.heads, self.op.width, self.op.max_k = heads, width, max_k
        cdef uintptr_t slices, scales, bias, adapters
        for index, matrix in enumerate(matrices[:2]):
            slices, scales, bias, stride, format, count, rows, columns, homes, adapters, rank = matrix
            self.op.matrices[index] = pm_matrix(
                <const uint8_t *const *>slices, <float *>scales, <float *>bias, stride, format, count, rows, columns,
                homes, <pm_factors *>adapters, rank)
        if kind == EMBED:
            self.op.embed = options
        elif kind == SUM:
            self.op.sum.width = options["summed"]
        elif kind == BALANCE:
            self.op.balance = options
        elif kind == NORM:
            self.op.norm = options
        elif kind == CLAMP:
            self.op.clamp = options
        elif kind == JOIN:
            self.op.join.first_width = options["first_width"]
        elif kind == APPLY:
            self.op.apply.function = FUNCTIONS[options["function"]]
        elif kind in (ANGLES, ROPE):
            self.op.rope = options
        elif kind == TEMPERATURE:
            self.op.temperature = options
        elif kind == MATMUL:
            self.op.matmul.cap = options["cap"]
        elif kind in (GLU, DOWN):
            self.op.expert = {**options, "activation": ACTIVATIONS[options["activation"]]}
        elif kind == ROUTE:
            self.op.route = {**options, "scoring": SCORINGS[options["scoring"]]}
        elif kind in (STORE, ATTEND, POOL, RANK):
            self.op.cache = {**options, "shape": cache_shape(options["shape"])}
        elif kind in (CONV, SCAN):
            self.op.state = options

    def workspace_bytes(self, int capacity):
        return pm_op_workspace(&self.op, capacity)

    def scratch_bytes(self):
        return pm_op_scratch(&self.op)

    def place(self, list operands, out, size_t workspace):
        for index, place in enumerate(operands[:PM_OPERANDS]):
            self.op.operands[index] = value_at(place)
        self.op.out, self.op.workspace = value_at(out), workspace


# A step's arrays of one number for each token.
cdef enum:
    ID, POSITION, OWNER, EVERYONE, WANTED, OUTPUT_ROW, COLUMNS


cdef class Step:
    cdef pm_step step
    cdef int32_t *numbers
    cdef pm_sequence *sequences

    def __cinit__(self, pieces, int page_groups, uintptr_t output, uintptr_t forced):
        cdef int tokens = 0, token = 0, owner, start, wanted, count, index
        cdef uintptr_t policies, pages, before, after, grid_table
        cdef pm_sequence *sequence
        for piece in pieces:
            tokens += len(piece[0])
        self.numbers = <int32_t *>allocate(COLUMNS * <size_t>tokens, sizeof(int32_t))
        self.sequences = <pm_sequence *>allocate(len(pieces), sizeof(pm_sequence))
        cdef int32_t *column[COLUMNS]
        for index in range(COLUMNS):
            column[index] = self.numbers + index * <size_t>tokens
        self.step = pm_step(tokens, 0, page_groups, column[ID], column[POSITION], column[OWNER], column[EVERYONE],
                            column[WANTED], column[OUTPUT_ROW], self.sequences, <int32_t *>forced, <float *>output,
                            False)
        for owner, piece in enumerate(pieces):
            (ids, start, wanted, policies, pages, before, after, replayed, tentative, earlier, adapter, together,
             grids) = piece
            sequence = self.sequences + owner
            sequence.policies, sequence.pages = <pm_policy *>policies, <uint8_t *const *>pages
            sequence.state_before, sequence.state_after = <char *>before, <char *>after
            sequence.replayed, sequence.tentative, sequence.start = replayed, tentative, start
            for index in range(min(len(earlier), PM_EARLIER)):
                sequence.earlier[index] = earlier[-1 - index]
            count, grid_table = len(ids), address(grids)
            sequence.adapter, sequence.horizon = adapter, start + count if together else 0
            sequence.grids, sequence.grid_count = <pm_grid *>grid_table, len(grids) if grid_table else 0
            for index in range(count):
                column[ID][token], column[POSITION][token], column[OWNER][token] = ids[index], start + index, owner
                column[EVERYONE][token], column[OUTPUT_ROW][token] = token, -1
                if index >= count - wanted:
                    column[WANTED][self.step.wanted_count], column[OUTPUT_ROW][token] = token, self.step.wanted_count
                    self.step.wanted_count += 1
                token += 1

    def __dealloc__(self):
        PyMem_Free(self.numbers)
        PyMem_Free(self.sequences)

    def address(self):
        return <uintptr_t>&self.step


cdef class Pool:
    cdef pm_pool *pool
    cdef int64_t process
    cdef readonly int threads, nodes

    def __cinit__(self, int threads, int cores, int nodes=1):
        if not 1 <= nodes <= threads:
            raise ValueError(f"{threads} threads cannot serve {nodes} nodes")
        self.threads, self.nodes, self.process = threads, nodes, pm_process_id()
        self.pool = pm_pool_create(threads, cores, nodes)
        if not self.pool:
            raise MemoryError(f"cannot start {threads} threads")

    def handles(self):
        return [pm_pool_handle(self.pool, thread) for thread in range(1, self.threads)]

    def __dealloc__(self):
        # A forked child has a copy of the pool but none of its threads.
        if self.pool and self.process == pm_process_id():
            pm_pool_destroy(self.pool)


cdef class Program:
    cdef pm_program program
    cdef Kernels kernels
    cdef int stage_count

    def __cinit__(self, Kernels kernels, list stages, uintptr_t arena, uintptr_t rooms, size_t room_bytes,
                  size_t local_bytes, int threads, int nodes=1):
        self.kernels, self.stage_count = kernels, len(stages)
        self.program = pm_program(&kernels.table, NULL, NULL, NULL, <char *>arena, <char *>rooms, room_bytes,
                                  local_bytes, threads, nodes, kernels.way)
        cdef size_t count = sum([len(stage) for stage in stages])
        cdef pm_op *ops = <pm_op *>allocate(count, sizeof(pm_op))
        self.program.ops = ops
        self.program.numberings = <pm_numbering *>allocate(count, sizeof(pm_numbering))
        self.program.stages = <pm_stage *>allocate(len(stages), sizeof(pm_stage))
        cdef Op op
        count = 0
        for index, stage in enumerate(stages):
            self.program.stages[index] = pm_stage(count, len(stage), 0, 0, 0)
            for op in stage:
                if any([op.op.matrices[i].homes not in (0, 1, nodes) for i in range(2)]):
                    raise ValueError("a matrix is divided among another number of nodes")
                ops[count] = op.op
                count += 1

    def __dealloc__(self):
        PyMem_Free(<void *>self.program.ops)
        PyMem_Free(self.program.numberings)
        PyMem_Free(self.program.stages)

    def address(self):
        return <uintptr_t>&self.program

    def run(self, Pool pool not None, Step step not None, int start, int stop, bint keep_sums):
        if pool.threads != self.program.threads or not 0 <= start <= stop <= self.stage_count:
            raise ValueError("the pool or the stages are not this program's")
        cdef pm_progress progress
        step.step.keep_sums, self.program.fetching = keep_sums, self.kernels.way
        with nogil:
            progress = pm_run(&self.program, pool.pool, &step.step, start, stop)
        return progress.stage, None if progress.bad_router == PM_NO_LAYER else progress.bad_router

    def take_timings(self):
        cdef pm_stage *stage
        timings = []
        for index in range(self.stage_count):
            stage = self.program.stages + <int>index
            timings.append((stage.nanoseconds, stage.serial_nanoseconds, stage.barriers))
            stage.nanoseconds = stage.serial_nanoseconds = stage.barriers = 0
        return timings


def fill_memory(Pool pool not None, uint8_t[::1] memory not None):
    """Write ones to the whole megabytes of `memory`."""
    cdef uint8_t *start = &memory[0]
    with nogil:
        pm_fill_memory(pool.pool, start, memory.shape[0] // PM_READ_ITEM_BYTES)


def read_memory(Pool pool not None, const uint8_t[::1] memory not None, int streams, int ahead):
    """Read the whole megabytes of `memory`, and return the sum of each cache line's first byte."""
    cdef const uint8_t *start = &memory[0]
    with nogil:
        total = pm_read_memory(pool.pool, start, memory.shape[0] // PM_READ_ITEM_BYTES, streams, ahead)
    return total
