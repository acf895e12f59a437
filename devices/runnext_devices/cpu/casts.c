/* Casts of contiguous elements. They are C's conversions, as NumPy's are, so they raise the same
 * flags. A float that is out of an integer's range gives what the processor makes of it. */
#include "kernels.h"

#define CAST(name, From, To, per_element, value)         \
    static int name(LOOP_PARAMETERS)                     \
    {                                                    \
        const From *restrict in = (const From *)args[0]; \
        To *restrict out = (To *)args[1];                \
        for (word i = 0, n = *count * per_element; i < n; i++) \
            out[i] = (To)(value);                        \
        return 0;                                        \
    }

/* There are two lists because a macro cannot expand within itself. */
#define EACH_SOURCE(DO)                                                             \
    DO(i1, int8_t) DO(u1, uint8_t) DO(i2, int16_t) DO(u2, uint16_t) DO(i4, int32_t) \
    DO(u4, uint32_t) DO(i8, int64_t) DO(u8, uint64_t) DO(f, float) DO(d, double)    \
    DO(g, long double)
#define EACH_TARGET(DO, ...)                                                                    \
    DO(i1, int8_t, __VA_ARGS__) DO(u1, uint8_t, __VA_ARGS__) DO(i2, int16_t, __VA_ARGS__)       \
    DO(u2, uint16_t, __VA_ARGS__) DO(i4, int32_t, __VA_ARGS__) DO(u4, uint32_t, __VA_ARGS__)    \
    DO(i8, int64_t, __VA_ARGS__) DO(u8, uint64_t, __VA_ARGS__) DO(f, float, __VA_ARGS__)        \
    DO(d, double, __VA_ARGS__) DO(g, long double, __VA_ARGS__)

#define DEFINE_PAIR(to, To, from, From) CAST(from##_to_##to, From, To, 1, in[i])
#define DEFINE_REAL(code, Type)                         \
    EACH_TARGET(DEFINE_PAIR, code, Type)                \
    CAST(code##_to_b, Type, uint8_t, 1, in[i] != 0)     \
    CAST(b_to_##code, uint8_t, Type, 1, in[i] != 0)

#define DEFINE_COMPLEX(code, part, Part)                                             \
    CAST(code##_to_b, Part, uint8_t, 1, (in[2 * i] != 0) | (in[2 * i + 1] != 0))     \
    CAST(code##_to_F, Part, float, 2, in[i])                                         \
    CAST(code##_to_D, Part, double, 2, in[i])                                        \
    CAST(code##_to_G, Part, long double, 2, in[i])                                   \
    static int part##_to_##code(LOOP_PARAMETERS)                                     \
    {                                                                                \
        const Part *restrict in = (const Part *)args[0];                             \
        Part *restrict out = (Part *)args[1];                                        \
        for (word i = 0, n = *count; i < n; i++) {                                   \
            out[2 * i] = in[i];                                                      \
            out[2 * i + 1] = 0;                                                      \
        }                                                                            \
        return 0;                                                                    \
    }

EACH_SOURCE(DEFINE_REAL)
DEFINE_COMPLEX(F, f, float)
DEFINE_COMPLEX(D, d, double)
DEFINE_COMPLEX(G, g, long double)

#define ENTRY(from, to) {#from " to " #to, from##_to_##to},
#define LIST_PAIR(to, To, from) ENTRY(from, to)
#define LIST_REAL(code, Type) EACH_TARGET(LIST_PAIR, code) ENTRY(code, b) ENTRY(b, code)
#define LIST_COMPLEX(code, part) \
    ENTRY(code, b) ENTRY(code, F) ENTRY(code, D) ENTRY(code, G) ENTRY(part, code)

const Named cast_loops[] = {
    EACH_SOURCE(LIST_REAL) LIST_COMPLEX(F, f) LIST_COMPLEX(D, d) LIST_COMPLEX(G, g){NULL, NULL},
};
