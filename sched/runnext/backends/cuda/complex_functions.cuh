// The transcendental functions of complex numbers. Branch cuts, infinities and NaNs follow
// Annex G of the C standard, as NumPy's do, and nothing overflows unless the result does.

constexpr double HALF_PI = 1.57079632679489661923;
constexpr double DOMINANT = 1e9;     // beside its square, 1 is lost in rounding
constexpr double EXP_DOMINANT = 20;  // beside its exponential, the reciprocal of that is lost

template <class T> Complex<T> swap_parts(Complex<T> a) { return {a.im, a.re}; }

// A power of 4 by which to scale `a`, so that its modulus neither overflows nor is subnormal.
template <class T> T safe_scale(Complex<T> a) {
    T size = hypot(a.re, a.im);
    return size > T(1e30) ? T(0.25) : size < T(1e-30) ? T(0x1p54) : T(1);
}
template <class T> T log_modulus(Complex<T> a) {
    T scale = safe_scale(a), size = hypot(a.re * scale, a.im * scale);
    if (!(size > T(0.7) && size < T(1.5))) return log(size) - log(scale);
    // Near the unit circle the sum cancels, so the squares' rounding errors count.
    T x = maximum(fabs(a.re), fabs(a.im)), y = minimum(fabs(a.re), fabs(a.im));
    return log1p(x * x - 1 + y * y + (fma(x, x, -(x * x)) + fma(y, y, -(y * y)))) / 2;
}
template <class T> Complex<T> complex_log(Complex<T> a) { return {log_modulus(a), atan2(a.im, a.re)}; }
template <class T> Complex<T> complex_sqrt(Complex<T> a) {
    if (isinf(a.im)) return {infinity<T>(), a.im};
    if (a.re == 0 && a.im == 0) return {0, a.im};
    T scale = safe_scale(a), x = fabs(a.re) * scale;
    T large = sqrt((x + hypot(x, a.im * scale)) / 2) / sqrt(scale), small = fabs(a.im) / (2 * large);
    return a.re < 0 ? Complex<T>{small, copysign(large, a.im)} : Complex<T>{large, copysign(small, a.im)};
}

// `wave` is a sine or a cosine. A product with a zero is zero, whatever the other factor is.
template <class T> T times_exp(T wave, T x, T weight = 1) {
    if (wave == 0) return wave;
    T whole = exp(x);
    if (isfinite(whole)) return wave * (whole * weight);
    T root = exp(x / 4);
    return wave * root * root * (root * weight) * root;
}
template <class T> T times_cosh(T wave, T x) {
    return fabs(x) < T(EXP_DOMINANT) ? wave * cosh(x) : times_exp(wave, fabs(x), T(0.5));
}
template <class T> T times_sinh(T wave, T x) {
    if (x == 0 && is_nan(wave)) return x;
    if (fabs(x) < T(EXP_DOMINANT)) return wave * sinh(x);
    return times_exp(x < 0 ? -wave : wave, fabs(x), T(0.5));
}
template <class T> bool is_infinite_with_no_phase(Complex<T> a) { return isinf(a.re) && !isfinite(a.im); }

template <class T> Complex<T> complex_exp(Complex<T> a) {
    if (is_infinite_with_no_phase(a)) return a.re < 0 ? Complex<T>{0, 0} : Complex<T>{a.re, not_a_number<T>()};
    return {times_exp(cos(a.im), a.re), times_exp(sin(a.im), a.re)};
}
template <class T> Complex<T> complex_sinh(Complex<T> a) {
    if (is_infinite_with_no_phase(a)) return {infinity<T>(), not_a_number<T>()};
    return {times_sinh(cos(a.im), a.re), times_cosh(sin(a.im), a.re)};
}
template <class T> Complex<T> complex_cosh(Complex<T> a) {
    if (is_infinite_with_no_phase(a)) return {infinity<T>(), not_a_number<T>()};
    return {times_cosh(cos(a.im), a.re), times_sinh(sin(a.im), a.re)};
}
template <class T> Complex<T> complex_tanh(Complex<T> a) {
    if (is_infinite_with_no_phase(a)) return {copysign(T(1), a.re), 0};
    if (a.im == 0) return {tanh(a.re), a.im};
    if (a.re == 0) return {a.re, tan(a.im)};
    T sine = sin(a.im), cosine = cos(a.im);
    if (fabs(a.re) >= T(EXP_DOMINANT) && isfinite(a.im))
        return {copysign(T(1), a.re), 4 * sine * cosine * exp(-2 * fabs(a.re))};
    T growth = sinh(a.re), divisor = growth * growth + cosine * cosine;
    return {growth * cosh(a.re) / divisor, sine * cosine / divisor};
}
template <class T> Complex<T> complex_sin(Complex<T> a) { return swap_parts(complex_sinh(swap_parts(a))); }
template <class T> Complex<T> complex_cos(Complex<T> a) { return complex_cosh(Complex<T>{-a.im, a.re}); }
template <class T> Complex<T> complex_tan(Complex<T> a) { return swap_parts(complex_tanh(swap_parts(a))); }

// Kahan's formulas, from the roots of 1 - a and 1 + a, have no cancellation near the branch cuts.
template <class T> Complex<T> complex_asin(Complex<T> a) {
    if (hypot(a.re, a.im) > T(DOMINANT))
        return {atan2(a.re, fabs(a.im)), copysign(log_modulus(a) + T(LOG_2), a.im)};
    if (a.re == 0) return {a.re, asinh(a.im)};
    auto u = complex_sqrt(Complex<T>{1 - a.re, -a.im}), v = complex_sqrt(Complex<T>{1 + a.re, a.im});
    return {atan2(a.re, u.re * v.re - u.im * v.im), asinh(u.re * v.im - u.im * v.re)};
}
template <class T> Complex<T> complex_acos(Complex<T> a) {
    T im = -complex_asin(a).im;
    if (hypot(a.re, a.im) > T(DOMINANT)) return {atan2(fabs(a.im), a.re), im};
    if (a.re == 0) return {T(HALF_PI), im};
    auto u = complex_sqrt(Complex<T>{1 - a.re, -a.im}), v = complex_sqrt(Complex<T>{1 + a.re, a.im});
    return {2 * atan2(u.re, v.re), im};
}
template <class T> Complex<T> complex_atanh(Complex<T> a) {
    T x = fabs(a.re), y = a.im, half_size = hypot(x / 2, y / 2);
    if (isinf(half_size)) return {copysign(T(0), a.re), is_nan(y) ? y : copysign(T(HALF_PI), y)};
    if (half_size > T(DOMINANT))
        return {a.re / 4 / half_size / half_size, copysign(T(HALF_PI), y) - y / 4 / half_size / half_size};
    if (x == 0) return {a.re, atan(y)};
    bool is_near_pole = x == 1 && fabs(y) < T(1 / DOMINANT);  // where y * y could underflow
    T re = is_near_pole ? (T(LOG_2) - log(fabs(y))) / 2 : log1p(4 * x / ((1 - x) * (1 - x) + y * y)) / 4;
    return {copysign(re, a.re), atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2};
}
template <class T> Complex<T> complex_asinh(Complex<T> a) { return swap_parts(complex_asin(swap_parts(a))); }
template <class T> Complex<T> complex_atan(Complex<T> a) { return swap_parts(complex_atanh(swap_parts(a))); }
template <class T> Complex<T> complex_acosh(Complex<T> a) {
    auto angle = complex_acos(a);
    return {fabs(angle.im), is_nan(a.im) ? angle.re : copysign(angle.re, a.im)};
}

// exp(a) - 1 would lose all the digits of a small result.
template <class T> Complex<T> complex_expm1(Complex<T> a) {
    T half_sine = sin(a.im / 2);
    return {expm1(a.re) * cos(a.im) - 2 * half_sine * half_sine, exp(a.re) * sin(a.im)};
}
template <class T> Complex<T> complex_log1p(Complex<T> a) {
    return {log(hypot(a.re + 1, a.im)), atan2(a.im, a.re + 1)};
}

// As in NumPy, a small whole power is a product, which is exact where it can be.
template <class T> Complex<T> complex_power(Complex<T> base, Complex<T> exponent) {
    const Complex<T> one = {1, 0};
    if (exponent.re == 0 && exponent.im == 0) return one;
    if (base.re == 0 && base.im == 0) {
        T value = exponent.re > 0 ? 0 : not_a_number<T>();
        return {value, value};
    }
    if (exponent.im != 0 || !(fabs(exponent.re) < 100) || exponent.re != floor(exponent.re))
        return complex_exp(exponent * complex_log(base));
    int bits = int(fabs(exponent.re));
    for (; bits % 2 == 0; bits /= 2) base = base * base;
    Complex<T> result = base;
    while (bits /= 2) {
        base = base * base;
        if (bits % 2) result = result * base;
    }
    return exponent.re < 0 ? one / result : result;
}
