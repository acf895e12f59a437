// Thrust's complex functions, by way of C's.
namespace thrust {
template <class T> struct complex {
    T re, im;
    T real() const { return re; }
    T imag() const { return im; }
};
#define COMPLEX(name) template <class T> complex<T> name(complex<T> x) { \
    _Complex double result = __builtin_c##name({x.re, x.im}); \
    return {T(__real__ result), T(__imag__ result)}; }
COMPLEX(sqrt) COMPLEX(exp) COMPLEX(log) COMPLEX(sin) COMPLEX(cos) COMPLEX(tan)
COMPLEX(sinh) COMPLEX(cosh) COMPLEX(tanh) COMPLEX(asin) COMPLEX(acos) COMPLEX(atan)
COMPLEX(asinh) COMPLEX(acosh) COMPLEX(atanh)
}
