// What generated kernels are written in: NumPy's arithmetic, where that is not C++'s.
// A kernel includes no library's headers, so it needs no include paths and compiles quickly.

typedef signed char int8;
typedef unsigned char uint8;
typedef short int16;
typedef unsigned short uint16;
typedef int int32;
typedef unsigned uint32;
typedef long long int64;
typedef unsigned long long uint64;

// A half is held in a float, which is rounded again after each op, as in NumPy.
#ifdef __CUDACC_RTC__
inline float from_half(unsigned short h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
inline unsigned short to_half(float x) { unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
inline unsigned short to_half(double x) { unsigned short h; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(h) : "d"(x)); return h; }
#endif
constexpr double LOG_2 = 0.693147180559945309417;
template <class T> T infinity() { return __int_as_float(0x7f800000); }
template <class T> T not_a_number() { return __int_as_float(0x7fc00000); }

// Integers wrap round. Signed overflow is undefined in C++, so they are computed unsigned.
template <class T> struct Wide { typedef unsigned type; };
template <> struct Wide<int64> { typedef uint64 type; };
template <> struct Wide<uint64> { typedef uint64 type; };
template <class T> typename Wide<T>::type wide(T x) { return x; }
template <class T> typename Wide<T>::type magnitude(T x) { return x < 0 ? 0 - wide(x) : wide(x); }
template <class T> bool is_minus_one(T x) { return x < 0 && x == T(-1); }

template <class T, class F> T to_integer(F x) { return x < 0 ? T(int64(x)) : T(uint64(x)); }

template <class T> T int_fmod(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }
template <class T> T int_remainder(T a, T b) {
    T rest = int_fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> T int_floor_divide(T a, T b) {
    if (b == 0) return 0;
    if (is_minus_one(b)) return 0 - wide(a);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <class T> T int_power(T base, T exponent) {
    auto result = wide(T(1)), factor = wide(base);
    for (auto bits = wide(exponent); bits; bits >>= 1, factor *= factor)
        if (bits & 1) result *= factor;
    return result;
}
template <class T> typename Wide<T>::type gcd(T a, T b) {
    auto x = magnitude(a), y = magnitude(b);
    while (y) { auto rest = x % y; x = y; y = rest; }
    return x;
}
template <class T> T lcm(T a, T b) { auto d = gcd(a, b); return d ? magnitude(a) / d * magnitude(b) : 0; }
template <class T> T left_shift(T a, T b) { return wide(b) < 8 * sizeof(T) ? wide(a) << b : 0; }
template <class T> T right_shift(T a, T b) { return wide(b) < 8 * sizeof(T) ? a >> b : -(a < 0); }

template <class T> T float_remainder(T a, T b) {
    T rest = fmod(a, b);
    if (rest == 0) return copysign(T(0), b);
    return (rest < 0) != (b < 0) ? rest + b : rest;
}
// From the exact remainder, as the rounded quotient can be one too large: 1.0 // 0.1 is 9.
template <class T> T float_floor_divide(T a, T b) {
    if (b == 0) return a / b;
    T rest = fmod(a, b), quotient = (a - rest) / b;
    if (rest != 0 && (rest < 0) != (b < 0)) quotient -= 1;
    if (quotient == 0) return copysign(T(0), a / b);
    T whole = floor(quotient);
    return quotient - whole > T(0.5) ? whole + 1 : whole;
}
template <class T> T log_add_exp(T a, T b) {
    if (a == b) return a + T(LOG_2);
    return (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}
template <class T> T log_add_exp2(T a, T b) {
    if (a == b) return a + 1;
    return (a > b ? a : b) + T(1.44269504088896340736) * log1p(exp2(-fabs(a - b)));
}
template <class T> T fraction_of(T x) { T whole; return modf(x, &whole); }
template <class T> T mantissa_of(T x) { int exponent; return frexp(x, &exponent); }
template <class T> int exponent_of(T x) { int exponent = 0; if (isfinite(x)) frexp(x, &exponent); return exponent; }
template <class T> T scale_by(T x, int64 n) { return ldexp(x, int(n < -9999 ? -9999 : n > 9999 ? 9999 : n)); }
template <class T> T logit(T x) {
    if (x < T(0.3) || x > T(0.65)) return log(x / (1 - x));
    return log1p(2 * x - 1) - log1p(1 - 2 * x);  // the quotient is near 1 here
}

template <class T> struct alignas(2 * sizeof(T)) Complex { T re, im; };
template <class T> Complex<T> operator+(Complex<T> a, Complex<T> b) { return {a.re + b.re, a.im + b.im}; }
template <class T> Complex<T> operator-(Complex<T> a, Complex<T> b) { return {a.re - b.re, a.im - b.im}; }
template <class T> Complex<T> operator-(Complex<T> a) { return {-a.re, -a.im}; }
template <class T> Complex<T> operator*(Complex<T> a, T b) { return {a.re * b, a.im * b}; }
template <class T> Complex<T> operator*(Complex<T> a, Complex<T> b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
// Smith's method, which does not overflow on the way.
template <class T> Complex<T> operator/(Complex<T> a, Complex<T> b) {
    if (b.re == 0 && b.im == 0) return {a.re / T(0), a.im / T(0)};
    if (fabs(b.re) >= fabs(b.im)) {
        T ratio = b.im / b.re;
        return Complex<T>{a.re + a.im * ratio, a.im - a.re * ratio} * (1 / (b.re + b.im * ratio));
    }
    T ratio = b.re / b.im;
    return Complex<T>{a.re * ratio + a.im, a.im * ratio - a.re} * (1 / (b.im + b.re * ratio));
}
template <class T> Complex<T> complex_reciprocal(Complex<T> a) {
    if (fabs(a.re) >= fabs(a.im)) {
        T ratio = a.im / a.re, size = a.re + a.im * ratio;
        return {1 / size, -ratio / size};
    }
    T ratio = a.re / a.im, size = a.re * ratio + a.im;
    return {ratio / size, -1 / size};
}
template <class T> Complex<T> complex_sign(Complex<T> a) {
    T size = hypot(a.re, a.im), nan = not_a_number<T>();
    if (isinf(a.re) && isinf(a.im)) return {nan, nan};
    if (isinf(a.re)) return {copysign(T(1), a.re), 0};
    if (isinf(a.im)) return {0, copysign(T(1), a.im)};
    return size == 0 ? Complex<T>{0, 0} : Complex<T>{a.re / size, a.im / size};
}

// Complex numbers are in dictionary order, and a NaN in either part is in no order at all.
template <class T> bool is_nan(T x) { return x != x; }
template <class T> bool is_nan(Complex<T> x) { return x.re != x.re || x.im != x.im; }
template <class T> bool equal(T a, T b) { return a == b; }
template <class T> bool equal(Complex<T> a, Complex<T> b) { return a.re == b.re && a.im == b.im; }
inline bool equal(int64 a, uint64 b) { return a >= 0 && uint64(a) == b; }
inline bool equal(uint64 a, int64 b) { return equal(b, a); }
template <class T> bool less(T a, T b) { return a < b; }
template <class T> bool less(Complex<T> a, Complex<T> b) {
    return !is_nan(a) && !is_nan(b) && (a.re < b.re || (a.re == b.re && a.im < b.im));
}
inline bool less(int64 a, uint64 b) { return a < 0 || uint64(a) < b; }
inline bool less(uint64 a, int64 b) { return b > 0 && a < uint64(b); }
template <class A, class B> bool less_equal(A a, B b) { return less(a, b) || equal(a, b); }
template <class T> T maximum(T a, T b) { return is_nan(a) || less_equal(b, a) ? a : b; }
template <class T> T minimum(T a, T b) { return is_nan(a) || less_equal(a, b) ? a : b; }
template <class T> T maximum_number(T a, T b) { return is_nan(b) || less_equal(b, a) ? a : b; }
template <class T> T minimum_number(T a, T b) { return is_nan(b) || less_equal(a, b) ? a : b; }

// For `argmin` and `argmax`: a NaN wins, and of equals the first. A position below 0 is none.
template <class T> struct Found { T value; int64 position; };
template <bool largest, class T> Found<T> better(Found<T> a, Found<T> b) {
    if (a.position < 0 || b.position < 0) return a.position < 0 ? b : a;
    if (is_nan(a.value) != is_nan(b.value)) return is_nan(a.value) ? a : b;
    if (less(a.value, b.value)) return largest ? b : a;
    if (less(b.value, a.value)) return largest ? a : b;
    return a.position < b.position ? a : b;
}

// Where `np.pad` finds the value for a position outside an axis of `n` elements.
template <class I> bool inside(I at, I n) { return at >= 0 && at < n; }
template <class I> I pad_edge(I at, I n) { return at < 0 ? 0 : at < n ? at : n - 1; }
template <class I> I pad_wrap(I at, I n) {
    if (at < 0) at += n;
    return inside(at, n) ? at : int_remainder(at, n);
}
template <class I> I pad_reflect(I at, I n) {
    if (inside(at, n)) return at;
    at = int_remainder<I>(at, 2 * n - 2);
    return at < n ? at : 2 * n - 2 - at;
}
template <class I> I pad_symmetric(I at, I n) {
    if (inside(at, n)) return at;
    at = int_remainder<I>(at, 2 * n);
    return at < n ? at : 2 * n - 1 - at;
}
