// dst = activation(alpha * a_scale * b_scale * src + beta * dst + bias)

template <class S, class D> struct Epilogue {
    Strided<const S> src;
    Strided<D> dst;
    Strided<const D> bias;
    Strided<const float> a_scale, b_scale;
    Strided<const int> a_exponents, b_exponents;
    Tiling tiling;
    i64 activation, exponent_offset;
    double alpha_re, alpha_im, beta_re, beta_im;
};
enum Activation { NONE, RELU, GELU_TANH };

// The arithmetic of each kind of result.
template <class T> struct Math {
    template <class X> static __device__ T from(X x) { return T(x); }
    static __device__ T scalar(double re, double) { return T(re); }
    static __device__ T scaled(T x, float scale) { return x * scale; }
    static __device__ T shifted(T x, int exponent) { return ldexp(x, exponent); }
    static __device__ T activated(T x, i64 activation) {
        if (activation == RELU) return x < 0 ? T(0) : x;
        if (activation == NONE) return x;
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
template <class D> struct Wide { typedef decltype(widen(D{})) type; };
template <> struct Wide<int32> { typedef u32 type; };

template <class S, class D> __global__ void __launch_bounds__(THREADS) epilogue(Epilogue<S, D> p) {
    typedef typename Wide<D>::type T;
    typedef Math<T> M;
    i64 b = p.tiling.batch(), row = p.tiling.row();
    if (row >= p.tiling.rows) return;
    bool unit_alpha = p.alpha_re == 1 && p.alpha_im == 0, unit_beta = p.beta_re == 1 && p.beta_im == 0;
    bool accumulates = p.beta_re != 0 || p.beta_im != 0;
    T alpha = M::scalar(p.alpha_re, p.alpha_im), beta = M::scalar(p.beta_re, p.beta_im);

    // All reads come before the first write, so that they are in flight together.
    T values[PER_THREAD];
    #pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        i64 column = p.tiling.column(i);
        bool has_sum = p.src.data && column < p.tiling.columns;
        values[i] = has_sum ? M::from(widen(*p.src.at(b, row, column))) : T{};
    }
    #pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        i64 column = p.tiling.column(i);
        if (column >= p.tiling.columns) continue;
        T x = values[i];
        if (p.a_exponents.data) {
            int exponent = *p.a_exponents.at(b, row, column) + *p.b_exponents.at(b, row, column);
            x = M::shifted(x, exponent - int(p.exponent_offset));
        }
        if (p.a_scale.data) x = M::scaled(x, *p.a_scale.at(b, row, column));
        if (p.b_scale.data) x = M::scaled(x, *p.b_scale.at(b, row, column));
        if (p.src.data && !unit_alpha) x = alpha * x;
        if (accumulates) {
            T old = M::from(widen(*p.dst.at(b, row, column)));
            x = x + (unit_beta ? old : beta * old);
        }
        if (p.bias.data) x = x + M::from(widen(*p.bias.at(b, row, column)));
        values[i] = M::activated(x, p.activation);
    }
    #pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        i64 column = p.tiling.column(i);
        if (column < p.tiling.columns) store(p.dst.at(b, row, column), values[i]);
    }
}
