// What NVRTC has built in, for a host compiler. It includes nothing, so as to compile quickly.
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

struct Position { unsigned x, y; };
extern "C" Position threadIdx, blockIdx, gridDim;
extern "C" void __syncthreads();

#define UNARY(name) \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name, F, D) \
    inline float name(float x, F y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, D y) { return __builtin_##name(x, y); }
#define TEST(name) \
    inline bool name(float x) { return __builtin_##name(x); } \
    inline bool name(double x) { return __builtin_##name(x); }
#define SPECIAL(name) \
    extern "C" double (*special_##name)(double); \
    inline float name(float x) { return special_##name(x); } \
    inline double name(double x) { return special_##name(x); }

namespace builtins {
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(sqrt) UNARY(cbrt)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(erf) UNARY(erfc)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(fmod, float, double) BINARY(pow, float, double) BINARY(hypot, float, double)
BINARY(atan2, float, double) BINARY(copysign, float, double) BINARY(nextafter, float, double)
BINARY(modf, float*, double*) BINARY(frexp, int*, int*) BINARY(ldexp, int, int)
TEST(isinf) TEST(isfinite) TEST(signbit)
SPECIAL(erfcx) SPECIAL(erfinv) SPECIAL(erfcinv) SPECIAL(normcdf) SPECIAL(normcdfinv)
}
using namespace builtins;

inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float from_half(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
inline unsigned short to_half(double x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
