/* Which thread starts with which of a stage's items.
 *
 * Threads and items are both numbered NUMA node by node, and each node has an equal part of both. A node's threads
 * form teams, which count their finished items together and steal from each other first. */
#pragma once

#include <stdint.h>

enum { PM_TEAM_THREADS = 8 }; /* the cores of one chiplet */

typedef struct {
    int begin, end;
} pm_range;

/* Part `number` of a range that is cut into `parts`. */
static inline pm_range pm_part(pm_range whole, int number, int parts) {
    const int64_t size = whole.end - whole.begin;
    return (pm_range){whole.begin + (int)(size * number / parts), whole.begin + (int)(size * (number + 1) / parts)};
}

/* The number of the part that holds `index`. */
static inline int pm_part_with(pm_range whole, int index, int parts) {
    return (int)(((int64_t)(index - whole.begin + 1) * parts - 1) / (whole.end - whole.begin));
}

typedef struct {
    int node, nodes;
    pm_range node_threads, team;
} pm_place;

static inline pm_place pm_place_of(int thread, int threads, int nodes) {
    const pm_range all = {0, threads};
    const int node = pm_part_with(all, thread, nodes);
    const pm_range near = pm_part(all, node, nodes);
    const int teams = (near.end - near.begin + PM_TEAM_THREADS - 1) / PM_TEAM_THREADS;
    return (pm_place){node, nodes, near, pm_part(near, pm_part_with(near, thread, teams), teams)};
}

/* The items that are dealt to some threads of one node. */
static inline pm_range pm_dealt(const pm_place *place, pm_range threads, int items) {
    const pm_range near = place->node_threads, own = pm_part((pm_range){0, items}, place->node, place->nodes);
    return (pm_range){pm_part(own, threads.begin - near.begin, near.end - near.begin).begin,
                      pm_part(own, threads.end - near.begin, near.end - near.begin).begin};
}

/* Whose items a thread takes in its `turn`-th turn: its own, its team's, its node's, and then anyone's. */
static inline int pm_owner_in_turn(const pm_place *place, int thread, int turn, int threads) {
    const pm_range circles[] = {{thread, thread + 1}, place->team, place->node_threads, {0, threads}};
    for (int i = 1; turn; i++) {
        const pm_range inner = circles[i - 1], outer = circles[i];
        const int size = outer.end - outer.begin;
        if (turn < size) return outer.begin + (inner.begin - outer.begin + turn) % size;
    }
    return thread;
}
