/* What Python hands to the runtime: a plan of ops, and a step of tokens to put through it.
 * Python checks every shape when it records an op and every index before a step. C trusts both. */
#pragma once

#include "kernels.h"

typedef enum {
    PM_CONSTANT, /* the offset is an address; 0 means that there is no such operand */
    PM_ARENA,    /* a row for each token of the step */
    PM_LOCAL,    /* one row for each thread, for values that never leave a row chain */
    PM_OUTPUT,   /* a row for each wanted token */
} pm_space;

/* A token's row is cut into heads, `step` bytes apart. A stride or step of 0 repeats the same numbers. */
typedef struct {
    size_t offset, stride, step;
    pm_space space;
} pm_value;

/* A LoRA adapter's change to one matrix: the product of b [rows][rank] and a [rank][columns]. A rank of 0 is none. */
typedef struct {
    const float *a, *b;
    int64_t rank;
} pm_factors;

/* One or more matrices of one shape: a layer's experts, or one for each head. */
typedef struct {
    const uint8_t *const *slices; /* [homes][count]; Python may change them between runs; NULL means "not here" */
    const float *scales;          /* [count] or NULL: a factor on the product */
    const float *bias;            /* [count][rows] or NULL */
    size_t stride;
    int format, count, rows, columns;
    /* 1, or the number of NUMA nodes. Node n holds every slice's panels from `panels * n / homes` on. */
    int homes;
    const pm_factors *adapters; /* [adapters][count] or NULL */
    int rank;                   /* the largest among them */
} pm_matrix;

/* Operands are named in each op's file under ops/. */
typedef enum pm_op_kind {
    /* Row ops see one token. A chain of them runs while the row is in the first-level cache. */
    PM_EMBED,
    PM_NORM,
    PM_ADD,
    PM_MULTIPLY,
    PM_SCALE,
    PM_APPLY,
    PM_CLAMP,
    PM_JOIN,
    PM_QUANTIZE,
    PM_ANGLES,
    PM_ROPE,
    PM_TEMPERATURE,
    PM_SUM,
    PM_BALANCE,
    PM_ROUTE,
    PM_STORE,
    /* Wide ops are cut into items for the threads. */
    PM_MATMUL,
    PM_GLU,
    PM_DOWN,
    PM_ATTEND,
    PM_POOL,
    PM_RANK,
    PM_CONV,
    PM_SCAN,
    /* These never run: their values are given, once or before each step. */
    PM_GIVEN,
    PM_INPUT,
} pm_op_kind;

typedef struct {
    int boundary;     /* the token that no n-gram reaches past */
    bool by_position; /* the row is the token's position, and not its id */
} pm_embed_options;
typedef struct {
    int width;
} pm_sum_options;
typedef struct {
    int rounds;
    float epsilon;
} pm_balance_options;
typedef struct {
    float divisor, epsilon;
    bool centres; /* subtracts the mean first, as a LayerNorm does */
} pm_norm_options;
typedef struct {
    float low, high;
} pm_clamp_options;
typedef struct {
    int first_width;
} pm_join_options;
typedef struct {
    pm_function function;
} pm_apply_options;
typedef struct {
    int start, pairs, shift; /* the shift is added to the position */
    bool adjacent;
    float magnitude;
} pm_rope_options;
typedef struct {
    float strength, length;
    int shift;
    bool power;
} pm_temperature_options;
typedef struct {
    float cap;
} pm_matmul_options;
typedef struct {
    pm_activation activation;
    float limit;
    bool quantized, weights_input;
} pm_expert_options;

typedef enum { PM_BY_SOFTMAX, PM_BY_SIGMOID, PM_BY_SQRT_SOFTPLUS } pm_scoring;

typedef struct {
    int trained, groups, groups_used;
    pm_scoring scoring;
    bool groups_by_maximum, renormalize, biases_logits;
    float scale;
} pm_route_options;

typedef struct {
    size_t offset; /* of this layer's first head in a page */
    int group;     /* which of a sequence's page tables */
    int window;
    bool chunked;
} pm_cache_place;

typedef struct {
    pm_cache_shape shape;
    pm_cache_place place, near; /* the second, if it has a window, is read beside the first */
    int kv_heads, stride;       /* positions for each entry */
    int picks, segment;             /* how many an index names, or 0; and the entries that a pick or a pool takes in */
    int raters;
    int own_segment; /* 1 if a token reads its own segment unpicked even when that is whole */
    bool both_ways; /* a token sees later ones too, up to its sequence's horizon */
    float scale;
} pm_cache_options;

typedef struct {
    size_t offset, journal; /* of the state and of its journal, in a sequence's recurrent memory */
    int taps, key_heads, key_width;
    bool corrects, decay_per_key, keys_alternate;
} pm_state_options;

enum { PM_OPERANDS = 5, PM_JOURNAL = 16, PM_EARLIER = 7 };

typedef struct {
    pm_op_kind kind;
    bool tail; /* runs only for wanted tokens */
    int layer, heads, width;
    int max_k; /* the most experts that a token's routing can name */
    pm_value in[PM_OPERANDS], out;
    size_t workspace; /* in the arena: what a wide op's threads share during its stage */
    pm_matrix matrices[2];
    union {
        pm_embed_options embed;
        pm_sum_options sum;
        pm_balance_options balance;
        pm_norm_options norm;
        pm_join_options join;
        pm_apply_options apply;
        pm_clamp_options clamp;
        pm_rope_options rope;
        pm_temperature_options temperature;
        pm_matmul_options matmul;
        pm_expert_options expert;
        pm_route_options route;
        pm_cache_options cache;
        pm_state_options state;
    };
} pm_op;

/* One token's routing: `count`, then `max_k` expert ids, best first, then as many float weights. */
typedef struct {
    int32_t count, ids[];
} pm_routing;

/* How one sequence routes in one layer. */
typedef struct {
    int32_t count, rescale;
    float floor, gain;
    const float *preference; /* [experts] or NULL: added to the ranking; minus infinity removes the expert */
    const float
        *sizes;     /* [experts][2] or NULL: a and b, where an expert's output is about exp(a + b * ln weight) long */
    int64_t spared; /* positions below this one route as the model was trained to */
    const float *bias;         /* [experts] or NULL: added to the logits, for ranking alone */
    const float *expert_gains; /* [experts] or NULL: a factor on each expert's final weight */
} pm_policy;

/* An image's tokens, where RoPE turns them by their row and column. Later tokens go on from the longer side. */
typedef struct {
    int32_t start, rows, columns;
} pm_grid;

typedef struct {
    const pm_policy *policies; /* [layers] */
    uint8_t *const *pages;     /* [entry / PM_SPAN][page_groups] */
    /* A step reads one copy of the recurrent state and writes another, so an abandoned step harms nothing. */
    const char *state_before;
    char *state_after;
    /* The last `tentative` tokens of a step, up to PM_JOURNAL, stay out of the state: what they would feed it goes
     * in its journal. The next step first feeds it the `replayed` entries that were kept. */
    int replayed, tentative;
    int32_t start, earlier[PM_EARLIER]; /* its first position in the step, and the ids before that, latest first */
    int adapter;                        /* from 1 on, or 0 for none */
    int horizon;                        /* the end of its tokens in the step if they see each other, or else 0 */
    int grid_count;
    const pm_grid *grids; /* in order */
} pm_sequence;

/* A sequence's tokens are adjacent, at consecutive positions. */
typedef struct {
    int tokens, wanted_count, page_groups;
    const int32_t *ids, *positions, *owners; /* [tokens]; an owner is an index into `sequences` */
    const int32_t *everyone, *wanted;        /* token numbers, ascending: all, and those whose output is wanted */
    const int32_t *output_rows;              /* [tokens]: the place in `wanted`, or -1 */
    const pm_sequence *sequences;
    /* [layers][tokens][max_k] or NULL: experts to run, ended by a negative. A first of -1 means route; -2, run none. */
    const int32_t *forced;
    float *output;
    bool keep_sums; /* `down` adds to what an earlier run of its stage left, with other experts present */
} pm_step;

/* The bytes of arena that a wide op needs for up to `capacity` tokens, and the scratch that any op needs per thread. */
size_t pm_op_workspace(const pm_op *op, int capacity);
size_t pm_op_scratch(const pm_op *op);
