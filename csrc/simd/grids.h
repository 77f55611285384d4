/* Turning the indices and signs of the IQ formats into codes. An index names the levels of an octet (eight weights)
 * or a quartet (four). There are two ways to look them up, and each supplies:
 *
 *   GRID_TABLE                 defines a table from a list of OCTET or QUARTET entries, and from GRID_CODES
 *   pick_bytes(a, b, picks)    byte i of each lane is the byte that byte i of `picks` names: 0 to 3 of a, 4 to 7 of b
 *   spread_fields              the bits from `first + i * step` of each lane, in its byte i
 *   indices_of_bytes           a lane's four indices: bytes of `low`, under the bits from `first + i * step` of `high`
 *   indices_of_words           or the four 16-bit words of two vectors; bits beyond a grid's size are ignored
 *   hold_octets                keeps a group's four indices in a `held_octets`
 *   hold_quartets              or eight index bytes, with their ninth bits in the low byte of `high`
 *   octet_codes, quartet_codes a group's codes from what was held, and a byte of signs for each octet */
#pragma once

#include "simd/simd.h"

typedef enum {
    EIGHT_SIGNS, /* bit i negates weight i */
    SEVEN_SIGNS, /* likewise, but the eighth is whatever makes their number even */
    ONE_NUDGE,   /* bit 0 takes two from all eight codes */
} sign_kind;

/* Always a compile-time constant. */
typedef struct {
    const void *table;
    int entries;
    uint64_t codes; /* a byte for each level, before signs */
    int zero;
    sign_kind signs;
} grid;

INLINE vu moved(vu words, int from, int to) { return from >= to ? words >> (from - to) : words << (to - from); }

/* Added to a byte number from 0 to 3, this makes the index for a shuffle that stays within lanes. */
INLINE vu lane_starts(int lanes) { return (vu)(lane_numbers() & (lanes - 1)) * 0x04040404u; }

#ifdef __AVX512VBMI__
#define GRIDS_ARE_QUICK true /* as quick as memory, so a wider layout would only lose */
#include "grids_permuted.h"
#else
#define GRIDS_ARE_QUICK false
#include "grids_loaded.h"
#endif
