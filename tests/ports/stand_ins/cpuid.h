/* A CPU that has every feature, but for VBMI if the variable LACKS_VBMI is set. */
#include_next <cpuid.h>
#include <stdlib.h>

#define __get_cpuid_count(leaf, subleaf, a, b, c, d)                                                                   \
    (*(a) = *(b) = *(d) = ~0u, *(c) = (leaf) == 7 && getenv("LACKS_VBMI") ? ~(unsigned)bit_AVX512VBMI : ~0u, (void)subleaf)
