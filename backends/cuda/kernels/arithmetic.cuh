// What an epilogue computes with, for each kind of result.
#pragma once

#include "common.cuh"

enum Activation { NONE, RELU, GELU_TANH };

template <class T> struct Math {
    template <class X> static __device__ T from(X x) { return T(x); }
    static __device__ T scalar(double re, double) { return T(re); }
    static __device__ T scaled(T x, float scale) { return x * scale; }
    static __device__ T shifted(T x, int exponent) { return ldexp(x, exponent); }
    static __device__ T activated(T x, i64 activation) {
        if (activation == RELU) return x < 0 ? T(0) : x;
        return T(0.5) * x * (1 + tanh(T(0.7978845608028654) * (x + T(0.044715) * x * x * x)));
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
