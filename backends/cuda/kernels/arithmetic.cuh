// What an epilogue computes with, for each kind of result.
#pragma once

#include "common.cuh"

// In the order of ACTIVATIONS in spec/activations.py.
enum Activation { NONE, RELU, GELU_TANH, GELU, SILU, SWIGLU };

// A product that the compiler does not fuse with a sum, so that every kernel rounds it alike.
template <class T> __device__ inline T times(T x, T y) { return x * y; }
__device__ inline float times(float x, float y) { return __fmul_rn(x, y); }
__device__ inline double times(double x, double y) { return __dmul_rn(x, y); }

// x * sigmoid(y). The float32 forms are short, since a fused epilogue has one for each of its sums.
__device__ inline float gated(float x, float y) { return __fdividef(x, 1 + __expf(-y)); }
__device__ inline double gated(double x, double y) { return x / (1 + exp(-y)); }

// The normal distribution's, to 7.5e-8: Abramowitz and Stegun, formula 26.2.17.
__device__ inline float cdf(float x) {
    float t = __fdividef(1, fmaf(0.2316419f, fabsf(x), 1));
    float sum = fmaf(fmaf(1.330274429f, t, -1.821255978f), t, 1.781477937f);
    sum = fmaf(fmaf(sum, t, -0.356563782f), t, 0.319381530f);
    float tail = times(sum * t, 0.398942280f * __expf(-0.5f * x * x));
    return x < 0 ? tail : 1 - tail;
}
__device__ inline double cdf(double x) { return 0.5 * erfc(-0.7071067811865476 * x); }

template <class T> struct Math {
    template <class X> static __device__ T from(X x) { return T(x); }
    static __device__ T scalar(double re, double) { return T(re); }
    static __device__ T scaled(T x, float scale) { return times(x, T(scale)); }
    static __device__ T shifted(T x, int exponent) { return ldexp(x, exponent); }
    // For SWIGLU, x is the gate.
    static __device__ T activated(T x, i64 activation) {
        if (activation == RELU) return x < 0 ? T(0) : x;
        if (activation == SILU || activation == SWIGLU) return gated(x, x);
        if (activation == GELU) return x * cdf(x);
        return gated(x, T(1.5957691216057308) * x * fma(T(0.044715) * x, x, T(1)));
    }
};
// Unsigned, so that overflow wraps as it does in cuBLAS.
template <> struct Math<u32> {
    template <class X> static __device__ u32 from(X x) { return u32(i64(x)); }
    static __device__ u32 scalar(double re, double) { return from(re); }
    static __device__ u32 scaled(u32 x, float) { return x; }
    static __device__ u32 shifted(u32 x, int) { return x; }
    static __device__ u32 activated(u32 x, i64 activation) {
        return activation == RELU && int(x) < 0 ? 0 : x;
    }
};
template <class R> struct Math<Complex<R>> {
    typedef Complex<R> T;
    static __device__ T from(T x) { return x; }
    static __device__ T scalar(double re, double im) { return {R(re), R(im)}; }
    static __device__ T scaled(T x, float) { return x; }
    static __device__ T shifted(T x, int) { return x; }
    static __device__ T activated(T x, i64) { return x; }
};
template <class D> struct Wide {
    typedef decltype(widen(D{})) type;
};
template <> struct Wide<int32> {
    typedef u32 type;
};
