/* Top-k selection, for routers and for sampling. */
#pragma once

#include <math.h>
#include <stdint.h>

/* The ids of the `most` largest values that are above minus infinity, largest first. Returns how many. */
static inline int select_largest(const float *values, int count, int most, int32_t *order) {
    enum { STRETCH = 32 }; /* values that are compared as vectors, and nearly always passed over */
    int found = 0;
    float bar = -INFINITY;
    for (int first = 0; first < count; first += STRETCH) {
        int above = first + STRETCH > count;
        if (!above)
            for (int id = first; id < first + STRETCH; id++) above |= values[id] > bar;
        for (int id = first; above && id < first + STRETCH && id < count; id++) {
            if (!(values[id] > bar)) continue;
            int place = found < most ? found++ : most - 1;
            for (; place > 0 && values[order[place - 1]] < values[id]; place--) order[place] = order[place - 1];
            order[place] = id;
            if (found == most) bar = values[order[most - 1]];
        }
    }
    return found;
}
