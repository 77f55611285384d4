"""The options that ops are recorded with. The runtime's structures, in csrc/plan.h, have the same names."""

from typing import Literal, TypeAlias, TypedDict

import numpy as np

from pymoe.graph.window import Window

Activation: TypeAlias = Literal["swiglu", "clamped_glu", "geglu", "shifted_glu", "squared_relu", "gelu", "exact_gelu"]
#: What will read a cache, which limits the forms that it can take. One for "encode" lasts only through its layer.
Reader: TypeAlias = Literal["attend", "encode", "gather", "rank", "pool"]
Scoring: TypeAlias = Literal["softmax", "sigmoid", "sqrt_softplus"]


class Options(TypedDict, total=False):
    """Each group belongs to the kinds of op that are named above it."""

    # CONSTANT
    array: np.ndarray
    # EMBED: the token that no n-gram reaches past, and whether a token's row is its position
    boundary: int
    by_position: bool
    # NORM and BALANCE
    divisor: float
    epsilon: float
    centres: bool
    rounds: int
    # APPLY, CLAMP, JOIN and SUM
    function: str
    low: float
    high: float
    first_width: int
    summed: int
    # ANGLES, ROPE and TEMPERATURE: `shift` is added to the position
    start: int
    pairs: int
    adjacent: bool
    magnitude: float
    shift: int
    strength: float
    length: int
    power: bool
    # MATMUL: the soft cap on its results, or 0
    cap: float
    # GLU and DOWN
    activation: Activation
    limit: float
    quantized: bool
    weights_input: bool
    # ROUTE: `scale` multiplies the picks' weights
    trained: int
    groups: int
    groups_used: int
    scoring: Scoring
    groups_by_maximum: bool
    renormalize: bool
    biases_logits: bool
    scale: float
    # STORE: the widths are a key's and a value's; with `in_keys`, a value is the start of its key
    kv_heads: int
    widths: tuple[int, int]
    in_keys: bool
    window: Window
    reader: Reader
    # ATTEND, RANK and POOL: attention's `scale` multiplies its scores
    both_ways: bool
    picks: int
    segment: int
    own_segment: int
    raters: int
    # CONV and SCAN
    taps: int
    key_heads: int
    key_width: int
    corrects: bool
    decay_per_key: bool
    keys_alternate: bool
