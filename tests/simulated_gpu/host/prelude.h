// Enough of CUDA C++ for g++ to compile CuPy's kernels for the host.
#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <initializer_list>
#include <limits>
#include <type_traits>
#include <utility>

#include "grid.h"

#define __device__
#define __host__
#define __global__
#define __constant__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __CUDA_ARCH__ 900
const int warpSize = 32;

template <class To, class From> To same_bits(From value) {
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}
#define __float_as_int same_bits<int, float>
#define __int_as_float same_bits<float, int>
#define __double_as_longlong same_bits<long long, double>
#define __longlong_as_double same_bits<double, long long>
#define __half_as_ushort(value) (__half_raw(value).x)
#define __ushort_as_half(bits) (half(__half_raw{bits}))
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned short __float2half_rn(float x) { return same_bits<unsigned short>(_Float16(x)); }
inline float __half2float(unsigned short x) { return same_bits<_Float16>(x); }

template <class T> T shuffled(T value, int lane) {
    memcpy(shuffle_board + threadIdx.x, &value, sizeof value);
    __syncwarp();
    if (lane >= 0 && lane < warpSize)
        memcpy(&value, shuffle_board + (threadIdx.x & -warpSize) + lane, sizeof value);
    __syncwarp();
    return value;
}
#define __shfl_sync(mask, value, lane, ...) shuffled(value, lane)
#define __shfl_up_sync(mask, value, step, ...) shuffled(value, int(threadIdx.x % 32) - (step))
#define __shfl_xor_sync(mask, value, bits, ...) shuffled(value, int(threadIdx.x % 32) ^ (bits))

// As PTX's: a NaN loses, and 0 is above -0.
#define OF_NUMBERS template <class A, class B, \
    class = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>>>
OF_NUMBERS auto min(A a, B b) { return a < b || b != b || (a == b && signbit(a)) ? a : b; }
OF_NUMBERS auto max(A a, B b) { return a > b || b != b || (a == b && signbit(b)) ? a : b; }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float normcdf(float x) { return erfc(-x * M_SQRT1_2) / 2; }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }

template <class T> T atomicCAS(T* place, T expected, T value) {
    return std::exchange(*place, *place == expected ? value : *place);
}
#define ATOMIC_ADD(T) inline T atomicAdd(T* place, T x) { return std::exchange(*place, *place + x); }
ATOMIC_ADD(int) ATOMIC_ADD(unsigned) ATOMIC_ADD(unsigned long long)
ATOMIC_ADD(float) ATOMIC_ADD(double)

#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/atomics.cuh>
#include <cupy/math_constants.h>

// PTX's cvt saturates at 32 or 64 bits, where the host's conversion wraps.
template <class To, class From> void store_result(To& place, const From& value) {
    constexpr bool is_float = std::is_floating_point_v<From> || std::is_same_v<From, float16>;
    if constexpr (is_float && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
        using Word = std::conditional_t<std::is_signed_v<To>, int, unsigned>;
        using Wide = std::conditional_t<sizeof(To) == 8, To, Word>;
        Wide low = std::numeric_limits<Wide>::min(), high = std::numeric_limits<Wide>::max();
        double x = value;
        place = x != x ? 0 : x <= low ? low : x >= high ? high : Wide(x);
    } else {
        place = value;
    }
}

template <class... A, size_t... I>
void call_kernel(void (*kernel)(A...), void** parameters, std::index_sequence<I...>) {
    kernel(*static_cast<std::remove_cv_t<A>*>(parameters[I])...);
}
template <class... A> void call_kernel(void (*kernel)(A...), void** parameters) {
    call_kernel(kernel, parameters, std::index_sequence_for<A...>{});
}
