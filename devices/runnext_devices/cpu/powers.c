/* The power of two scalars, for which NumPy calls the C library and not its own vector loop. */
#include <math.h>

#include "kernels.h"

#define POWER(function, Float)                                                            \
    static int scalar_##function(LOOP_PARAMETERS)                                         \
    {                                                                                     \
        for (word i = 0; i < *count; i++)                                                 \
            *(Float *)(args[2] + i * strides[2]) = function(                              \
                *(Float *)(args[0] + i * strides[0]), *(Float *)(args[1] + i * strides[1])); \
        return 0;                                                                         \
    }

POWER(powf, float)
POWER(pow, double)

const Named power_loops[] = {
    {"scalar power f", scalar_powf},
    {"scalar power d", scalar_pow},
    {NULL, NULL},
};
