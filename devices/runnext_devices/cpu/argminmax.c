/* `argmin` and `argmax`. A total is a pair of an index and a value. As in NumPy, a NaN beats every
 * number, and of equals the first wins. */
#include "kernels.h"

/* Reading so many terms to the end costs less than a mispredicted branch. */
enum { SHORT_ROW = 24 };

#define COMPLEX(name, Part) \
    typedef struct {        \
        Part re, im;        \
    } name;

COMPLEX(Complex64, float)
COMPLEX(Complex128, double)
COMPLEX(LongComplex, long double)

/* `AT_MOST` is false if either is a NaN. */
#define REAL_AT_MOST(a, b) ((a) <= (b))
#define COMPLEX_AT_MOST(a, b) \
    ((a).im == (a).im && (b).im == (b).im && \
     ((a).re < (b).re || ((a).re == (b).re && (a).im <= (b).im)))
#define argmax_KEEPS(AT_MOST, best, x) AT_MOST(x, best)
#define argmin_KEEPS(AT_MOST, best, x) AT_MOST(best, x)

/* `search` takes a block's terms, the extreme of each total's terms, and the totals. `count` has
 * the totals, the terms of each, the first term's index, and whether the totals are yet to be
 * begun; `strides` are from total to total, and from term to term. Blocks come in the order of
 * their indices. `join` is a binary loop on pairs. */
#define SEARCH(op, code, Type, AT_MOST)                                                           \
    static inline bool op##_beats_##code(Type x, Type best)                                       \
    {                                                                                             \
        return !op##_KEEPS(AT_MOST, best, x) && AT_MOST(best, best);                              \
    }                                                                                             \
    static inline word op##_find_##code(const Type *terms, word step, word depth, Type extreme)   \
    {                                                                                             \
        bool is_nan = !AT_MOST(extreme, extreme);                                                 \
        word found = 0;                                                                           \
        if (depth <= SHORT_ROW && !is_nan) {                                                      \
            for (word i = 0, missing = 1; i < depth; i++)                                         \
                found += missing &= !op##_KEEPS(AT_MOST, terms[i * step], extreme);               \
            return found;                                                                         \
        }                                                                                         \
        if (is_nan)                                                                               \
            while (found < depth - 1 && AT_MOST(terms[found * step], terms[found * step]))        \
                found++;                                                                          \
        else                                                                                      \
            while (found < depth - 1 && !op##_KEEPS(AT_MOST, terms[found * step], extreme))       \
                found++;                                                                          \
        return found;                                                                             \
    }                                                                                             \
    static int op##_search_##code(LOOP_PARAMETERS)                                                \
    {                                                                                             \
        const Type *extremes = (const Type *)args[1];                                             \
        Pair_##code *totals = (Pair_##code *)args[2];                                             \
        word width = count[0], depth = count[1], first = count[2], is_first = count[3];           \
        word step = strides[1] / (word)sizeof(Type);                                              \
        for (word i = 0; i < width; i++) {                                                        \
            if (is_first || op##_beats_##code(extremes[i], totals[i].value)) {                    \
                const Type *terms = (const Type *)(args[0] + i * strides[0]);                     \
                totals[i].index = first + op##_find_##code(terms, step, depth, extremes[i]);      \
                totals[i].value = extremes[i];                                                    \
            }                                                                                     \
        }                                                                                         \
        return 0;                                                                                 \
    }                                                                                             \
    static int op##_join_##code(LOOP_PARAMETERS)                                             \
    {                                                                                        \
        for (word i = 0; i < *count; i++) {                                                  \
            Pair_##code a = *(Pair_##code *)(args[0] + i * strides[0]);                      \
            Pair_##code b = *(Pair_##code *)(args[1] + i * strides[1]);                      \
            bool takes_b = a.index < b.index ? op##_beats_##code(b.value, a.value)           \
                                             : !op##_beats_##code(a.value, b.value);         \
            *(Pair_##code *)(args[2] + i * strides[2]) = takes_b ? b : a;                    \
        }                                                                                    \
        return 0;                                                                            \
    }

#define EACH_TYPE(DO)                  \
    DO(i1, int8_t, REAL_AT_MOST)       \
    DO(u1, uint8_t, REAL_AT_MOST)      \
    DO(i2, int16_t, REAL_AT_MOST)      \
    DO(u2, uint16_t, REAL_AT_MOST)     \
    DO(i4, int32_t, REAL_AT_MOST)      \
    DO(u4, uint32_t, REAL_AT_MOST)     \
    DO(i8, int64_t, REAL_AT_MOST)      \
    DO(u8, uint64_t, REAL_AT_MOST)     \
    DO(f, float, REAL_AT_MOST)         \
    DO(d, double, REAL_AT_MOST)        \
    DO(g, long double, REAL_AT_MOST)   \
    DO(F, Complex64, COMPLEX_AT_MOST)  \
    DO(D, Complex128, COMPLEX_AT_MOST) \
    DO(G, LongComplex, COMPLEX_AT_MOST)

#define DEFINE(code, Type, AT_MOST)     \
    typedef struct {                    \
        word index;                     \
        Type value;                     \
    } Pair_##code;                      \
    SEARCH(argmin, code, Type, AT_MOST) \
    SEARCH(argmax, code, Type, AT_MOST)

#define LIST(code, Type, AT_MOST)                                                        \
    {"argmin " #code, argmin_search_##code}, {"argmin join " #code, argmin_join_##code}, \
        {"argmax " #code, argmax_search_##code}, {"argmax join " #code, argmax_join_##code},

EACH_TYPE(DEFINE)

const Named search_loops[] = {EACH_TYPE(LIST){NULL, NULL}};
