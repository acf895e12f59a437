// The transcendental functions of complex numbers are Thrust's, which CuPy ships.
// Its headers are slow to compile, so only a kernel that needs one gets this part.
#include <cupy/complex.cuh>

template <class T> thrust::complex<T> to_thrust(Complex<T> x) { return {x.re, x.im}; }
template <class T> Complex<T> from_thrust(thrust::complex<T> x) { return {x.real(), x.imag()}; }

// As in NumPy, a small whole power is a product, which is exact where it can be.
template <class T> Complex<T> thrust_power(Complex<T> base, Complex<T> exponent) {
    const Complex<T> one = {1, 0};
    if (exponent.re == 0 && exponent.im == 0) return one;
    if (base.re == 0 && base.im == 0) {
        T value = exponent.re > 0 ? 0 : not_a_number<T>();
        return {value, value};
    }
    if (exponent.im != 0 || !(fabs(exponent.re) < 100) || exponent.re != floor(exponent.re))
        return from_thrust(thrust::exp(to_thrust(exponent * from_thrust(thrust::log(to_thrust(base))))));
    int bits = int(fabs(exponent.re));
    for (; bits % 2 == 0; bits /= 2) base = base * base;
    Complex<T> result = base;
    while (bits /= 2) {
        base = base * base;
        if (bits % 2) result = result * base;
    }
    return exponent.re < 0 ? one / result : result;
}
