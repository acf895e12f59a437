/* SciPy's `erf` of float32, with its bits, in vectors.
 *
 * SciPy computes a double and rounds it. So does this, with a polynomial that is less exact. Both
 * round to the same float unless they lie near the middle between two, and SciPy is asked then. */
#include <string.h>

#include "kernels.h"

enum { STRETCH = 64 };
/* The bits of floats. From 4 on, the result rounds to 1. Below 2^-120 it could underflow. */
enum { TINY = 0x03800000, FOUR = 0x40800000, INFINITE = 0x7f800000, MAGNITUDE = 0x7fffffff };
/* Rounding drops 29 bits of a double. The margin is at least 2^-35 of its value. */
enum { DROPPED = (1 << 29) - 1, MIDDLE = 1 << 28, MARGIN = 1 << 18 };

/* Chebyshev's interpolant of erf(x) / x up to x = 4, in powers of x² - 8, the highest first. Its
 * relative error is below 2^-36. */
static const double TERMS[] = {
    1.1166462458009535e-23,  -2.545436531938569e-22,  1.8307235626892695e-21,
    -3.2179379803656475e-20, 1.0485423624353012e-18,  -1.9122057318379986e-17,
    2.9037273765388203e-16,  -4.6032657454160684e-15, 7.074060634933833e-14,
    -1.0046447841219898e-12, 1.33618869785565e-11,    -1.6738670846255941e-10,
    1.9705935516044825e-09,  -2.1823150380234987e-08, 2.2845024194768496e-07,
    -2.280509288793172e-06,  2.2023680710620262e-05,  -0.0002103719705264127,
    0.0020574237010362348,   -0.0220720291517797,     0.35353099564340495,
};

INLINE double multiply_add(double a, double b, double c, bool is_fused)
{
    return is_fused ? __builtin_fma(a, b, c) : a * b + c;
}

/* Returns whether any result is in doubt. It raises no flag that NumPy would report. */
INLINE bool estimate(const uint32_t *restrict from, float *restrict to, int32_t *restrict doubts,
                     word count, bool is_fused)
{
    int32_t any = 0;
    for (word i = 0; i < count; i++) {
        int32_t size = from[i] & MAGNITUDE, is_tiny = (size > 0) & (size < TINY);
        uint32_t bits = (from[i] ^ size) | ((size < FOUR ? size : FOUR) & (is_tiny - 1));
        float clamped;
        memcpy(&clamped, &bits, sizeof bits);
        /* Even and odd powers apart, since one chain would wait on itself. */
        double x = clamped, t = multiply_add(x, x, -8, is_fused), even = TERMS[0], odd = TERMS[1];
#pragma GCC unroll 9
        for (int term = 2; term < 20; term += 2) {
            even = multiply_add(even, t * t, TERMS[term], is_fused);
            odd = multiply_add(odd, t * t, TERMS[term + 1], is_fused);
        }
        even = multiply_add(even, t * t, TERMS[20], is_fused);
        double value = x * multiply_add(odd, t, even, is_fused);
        uint64_t wide;
        memcpy(&wide, &value, sizeof wide);
        int32_t past = ((uint32_t)wide - (MIDDLE - MARGIN)) & DROPPED;
        any |= doubts[i] = (past <= 2 * MARGIN) | is_tiny | (size > INFINITE);
        to[i] = (float)value;
    }
    return any;
}

/* The result may be written over the operand. */
INLINE int erf_of_floats(const Loop *exact, char *const *args, word count, const word *strides,
                         bool is_fused)
{
    if (strides[0] != sizeof(float) || strides[1] != sizeof(float))
        return call_loop(exact, args, count, strides);
    int status = 0;
    for (word first = 0; first < count; first += STRETCH) {
        word length = count - first < STRETCH ? count - first : STRETCH;
        uint32_t from[STRETCH];
        int32_t doubts[STRETCH];
        float *to = (float *)args[1] + first;
        for (word i = 0; i < length; i++)
            memcpy(from + i, args[0] + (first + i) * sizeof(float), sizeof(float));
        if (estimate(from, to, doubts, length, is_fused))
            for (word i = 0; i < length; i++)
                if (doubts[i])
                    status |= call_loop(exact, (char *[]){(char *)(from + i), (char *)(to + i)}, 1,
                                        strides);
    }
    return status;
}

#ifdef __x86_64__
__attribute__((target("avx512f,avx512dq,avx512vl"))) static int erf_avx512(LOOP_PARAMETERS)
{
    return erf_of_floats(data, args, *count, strides, true);
}

__attribute__((target("avx2,fma"))) static int erf_avx2(LOOP_PARAMETERS)
{
    return erf_of_floats(data, args, *count, strides, true);
}
#endif

/* Its data is SciPy's `Loop`. */
static int erf_loop(LOOP_PARAMETERS)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return erf_avx512(context, args, count, strides, data);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return erf_avx2(context, args, count, strides, data);
#endif
    return erf_of_floats(data, args, *count, strides, false);
}

const Named erf_loops[] = {{"erf f", erf_loop}, {NULL, NULL}};
