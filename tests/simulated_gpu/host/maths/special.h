// CUDA's special functions that the C library lacks, for the few kernels that call them.
template <class Rising> double solved(Rising function, double value) {
    double low = -28, high = 28;
    for (int step = 0; step < 100; step++) {
        double middle = (low + high) / 2;
        (function(middle) < value ? low : high) = middle;
    }
    return high;
}
inline double erfcinv(double y) {
    if (!(y > 0 && y < 2)) return y == 0 ? INFINITY : y == 2 ? -INFINITY : NAN;
    return -solved([](double x) { return erfc(-x); }, y);
}
inline double erfinv(double y) { return erfcinv(1 - y); }
inline double normcdfinv(double p) { return -M_SQRT2 * erfcinv(2 * p); }
inline double erfcx(double x) {
    return x > 100 ? (1 - 0.5 / (x * x)) * M_2_SQRTPI / 2 / x : expl((long double)x * x) * erfcl(x);
}
inline double sinpi(double x) { return sin(M_PI * remainder(x, 2)); }
inline double cospi(double x) { return cos(M_PI * remainder(x, 2)); }
#define __noinline__
#define erfcinvf erfcinv
#define erfinvf erfinv
#define normcdfinvf normcdfinv
#define erfcxf erfcx
#define normcdff normcdf
