/* A CPU that has every feature, but for the one that the variable LACKING_FEATURE names. */
#include_next <cpuid.h>
#include <stdlib.h>
#include <string.h>

#define __builtin_cpu_supports(feature) (!getenv("LACKING_FEATURE") || strcmp(getenv("LACKING_FEATURE"), feature))
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)
