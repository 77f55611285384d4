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

typedef struct {
    unsigned a, b, c, d;
} registers;

static registers ask_cpu(unsigned leaf, unsigned subleaf) {
    registers r = {0};
    __get_cpuid_count(leaf, subleaf, &r.a, &r.b, &r.c, &r.d);
    return r;
}

static bool has_all(unsigned found, unsigned wanted) { return (found & wanted) == wanted; }

/* Whether the system saves those kinds of register when it switches threads. */
enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
static bool system_saves(unsigned kinds) {
    unsigned low = 0, high;
    if (ask_cpu(1, 0).c & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, kinds);
}

static bool has_avx2(void) {
    return system_saves(SAVES_YMM) && has_all(ask_cpu(1, 0).c, bit_FMA | bit_F16C) && ask_cpu(7, 0).b & bit_AVX2;
}

static bool has_avx2_vnni(void) { return has_avx2() && ask_cpu(7, 1).a & 1u << 4; }

static bool has_avx512(void) {
    return has_avx2() && system_saves(SAVES_ZMM) &&
           has_all(ask_cpu(7, 0).b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | (unsigned)bit_AVX512VL);
}

static bool has_avx512_vnni(void) { return has_avx512() && ask_cpu(7, 0).c & bit_AVX512VNNI; }

/* Since Ice Lake and Zen 4. Only the grid formats gain by it. */
static bool has_vbmi(void) { return has_all(ask_cpu(7, 0).c, bit_AVX512VBMI | bit_GFNI); }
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
