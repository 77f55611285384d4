/* Which instruction sets this CPU and its system can run, and their kernel tables.
 * The build defines PM_ISAS(each) as each(NAME) for the sets that it compiles, slowest first, and PM_HAS_NAME. */
#define _DARWIN_C_SOURCE
#include <string.h>

#include "kernels.h"

#define KERNEL_FILES(each, isa)                                                                                        \
    each(isa, floats, pm_format, kernels->formats)                                                                     \
    each(isa, small_blocks, pm_format, kernels->formats)                                                               \
    each(isa, k_quants, pm_format, kernels->formats)                                                                   \
    each(isa, narrow_k_quants, pm_format, kernels->formats)                                                            \
    each(isa, nonlinear, pm_format, kernels->formats)                                                                  \
    each(isa, grid_formats, pm_format, kernels->formats)                                                               \
    each(isa, ternary, pm_format, kernels->formats)                                                                    \
    each(isa, rows, pm_row_kernels, &kernels->rows)                                                                    \
    each(isa, attention, pm_attention_kernels, &kernels->attention)                                                    \
    each(isa, cache, pm_attention_kernels, &kernels->attention)                                                        \
    each(isa, recurrent, pm_recurrent_kernels, &kernels->recurrent)

static bool has_scalar(void) { return true; }

#if defined(__x86_64__)
#include <cpuid.h>

/* The compiler's checks also ask whether the system saves the registers. */
static bool has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
           (c & bit_F16C);
}

static bool has_avx2_vnni(void) {
    unsigned a, b, c, d;
    return has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1u << 4);
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_avx512_vnni(void) { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

/* Since Ice Lake and Zen 4. Only the grid formats gain by it. */
static bool has_vbmi(void) { return __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("gfni"); }
void pm_install_grid_formats_avx512_vbmi(pm_format *);

#elif defined(__aarch64__)

static bool has_neon(void) { return true; }

#if defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_feature(const char *name) {
    int present = 0;
    return sysctlbyname(name, &present, &(size_t){sizeof present}, NULL, 0) == 0 && present;
}

static bool has_neon_dot(void) { return true; } /* every Apple processor that runs macOS */
static bool has_neon_i8mm(void) { return has_feature("hw.optional.arm.FEAT_I8MM"); }

#elif defined(__linux__)
#include <sys/auxv.h>

/* HWCAP_ASIMDDP and HWCAP2_I8MM, by number: older C libraries lack the names. */
static bool has_neon_dot(void) { return getauxval(AT_HWCAP) & 1ul << 20; }
static bool has_neon_i8mm(void) { return has_neon_dot() && getauxval(AT_HWCAP2) & 1ul << 13; }

#else
static bool has_neon_dot(void) { return false; }
static bool has_neon_i8mm(void) { return false; }
#endif

#endif

#define DECLARE_FILE(isa, file, table, part) void pm_install_##file##_##isa(table *);
#define INSTALL_FILE(isa, file, table, part) pm_install_##file##_##isa(part);
#define DEFINE_INSTALLER(isa)                                                                                          \
    KERNEL_FILES(DECLARE_FILE, isa)                                                                                    \
    static void install_##isa(pm_kernels *kernels) { KERNEL_FILES(INSTALL_FILE, isa) }
PM_ISAS(DEFINE_INSTALLER)

#define LIST_ISA(isa) {#isa, has_##isa, install_##isa},
static const struct {
    const char *name;
    bool (*supported)(void);
    void (*install)(pm_kernels *);
} isas[] = {PM_ISAS(LIST_ISA){NULL, NULL, NULL}};

const char *pm_isa_name(int isa) { return isas[isa].name; }
bool pm_isa_supported(int isa) { return isas[isa].supported(); }

void pm_isa_install(int isa, pm_kernels *kernels) {
    memset(kernels, 0, sizeof *kernels);
    isas[isa].install(kernels);
#ifdef PM_HAS_avx512_vnni
    if (isas[isa].install == install_avx512_vnni && has_vbmi()) pm_install_grid_formats_avx512_vbmi(kernels->formats);
#endif
}
