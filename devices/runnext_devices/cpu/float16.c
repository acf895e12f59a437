/* Casts to and from float16, on the bits, so that a NaN keeps its payload and raises nothing. */
#include <fenv.h>

#include "kernels.h"

enum { FRACTION = 10, BIAS = 15, INFINITE = 0x7c00, SIGN = 0x8000 };

/* The other format has `width` bits, `fraction` of them after the point. */
static inline uint64_t widen(uint16_t half, int width, int fraction)
{
    int64_t bias = (1 << (width - fraction - 2)) - 1;
    uint64_t sign = (uint64_t)(half & SIGN) << (width - 16), magnitude = half & ~SIGN;
    int64_t rebias = magnitude >= INFINITE ? 2 * (bias - BIAS) : bias - BIAS;
    if (!magnitude)
        return sign;
    for (; magnitude < 1 << FRACTION; magnitude <<= 1) /* a subnormal */
        rebias--;
    return sign | (magnitude + (rebias << FRACTION)) << (fraction - FRACTION);
}

/* Rounds to nearest, and ties to even. Like NumPy, it judges underflow before it rounds. */
static inline uint16_t narrow(uint64_t bits, int width, int fraction, int *flags)
{
    int bias = (1 << (width - fraction - 2)) - 1, dropped = fraction - FRACTION;
    uint64_t one = (uint64_t)1 << fraction, magnitude = bits & (UINT64_MAX >> (65 - width));
    uint64_t digits = magnitude & (one - 1);
    uint16_t sign = bits >> (width - 16) & SIGN;
    int exponent = (int)(magnitude >> fraction) - bias;
    if (exponent > bias) {
        uint16_t payload = digits >> dropped;
        return sign | INFINITE | (digits && !payload ? 1 : payload);
    }
    if (exponent > -BIAS) {
        digits |= (uint64_t)(exponent + BIAS) << fraction;
    } else if (exponent < -BIAS - FRACTION) {
        *flags |= magnitude ? FE_UNDERFLOW : 0;
        return sign;
    } else {
        digits |= one;
        dropped += 1 - BIAS - exponent;
        *flags |= digits << (64 - dropped) ? FE_UNDERFLOW : 0;
    }
    uint64_t almost_half = ((uint64_t)1 << (dropped - 1)) - 1;
    uint64_t rounded = (digits + almost_half + (digits >> dropped & 1)) >> dropped;
    if (rounded < INFINITE)
        return sign | rounded;
    *flags |= FE_OVERFLOW;
    return sign | INFINITE;
}

#define CASTS(code, width, fraction)                                                       \
    static int e_to_##code(LOOP_PARAMETERS)                                                \
    {                                                                                      \
        const uint16_t *in = (const uint16_t *)args[0];                                    \
        uint##width##_t *out = (uint##width##_t *)args[1];                                 \
        for (word i = 0, n = *count; i < n; i++)                                           \
            out[i] = widen(in[i], width, fraction);                                        \
        return 0;                                                                          \
    }                                                                                      \
    static int code##_to_e(LOOP_PARAMETERS)                                                \
    {                                                                                      \
        const uint##width##_t *in = (const uint##width##_t *)args[0];                      \
        uint16_t *out = (uint16_t *)args[1];                                               \
        int flags = 0;                                                                     \
        for (word i = 0, n = *count; i < n; i++)                                           \
            out[i] = narrow(in[i], width, fraction, &flags);                               \
        if (flags)                                                                         \
            feraiseexcept(flags);                                                          \
        return 0;                                                                          \
    }

CASTS(f, 32, 23)
CASTS(d, 64, 52)

static int e_to_b(LOOP_PARAMETERS)
{
    const uint16_t *in = (const uint16_t *)args[0];
    char *restrict out = args[1];
    for (word i = 0, n = *count; i < n; i++)
        out[i] = (in[i] & ~SIGN) != 0;
    return 0;
}

const Named half_loops[] = {
    {"e to f", e_to_f}, {"e to d", e_to_d}, {"e to b", e_to_b},
    {"f to e", f_to_e}, {"d to e", d_to_e}, {NULL, NULL},
};
