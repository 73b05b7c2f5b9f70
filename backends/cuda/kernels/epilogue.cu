// dst = activation(alpha * a_scale * b_scale * src + beta * dst + bias)

#include "arithmetic.cuh"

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

template <class S, class D> __global__ void __launch_bounds__(THREADS) epilogue(Epilogue<S, D> p) {
    typedef typename Wide<D>::type T;
    typedef Math<T> M;
    Share share = p.tiling.share();
    int count = share.count;
    Run<D> dst = p.dst.of(share);
    wait_for_earlier_kernels();

    // One operand at a time, so that a thread's reads of it are in flight together.
    T x[PER_THREAD] = {};
    if (p.src.data) {
        Run<const S> src = p.src.of(share);
        EACH(i, count) x[i] = M::from(widen(src[i]));
        if (p.a_exponents.data) {
            Run<const int> a = p.a_exponents.of(share), b = p.b_exponents.of(share);
            EACH(i, count) x[i] = M::shifted(x[i], a[i] + b[i] - int(p.exponent_offset));
        }
        if (p.a_scale.data) {
            Run<const float> a = p.a_scale.of(share), b = p.b_scale.of(share);
            EACH(i, count) x[i] = M::scaled(M::scaled(x[i], a[i]), b[i]);
        }
        // A complex product with one would turn an infinity into NaN.
        if (p.alpha_re != 1 || p.alpha_im != 0) {
            T alpha = M::scalar(p.alpha_re, p.alpha_im);
            EACH(i, count) x[i] = alpha * x[i];
        }
    }
    if (p.beta_re == 1 && p.beta_im == 0) {
        EACH(i, count) x[i] = x[i] + M::from(widen(dst[i]));
    } else if (p.beta_re != 0 || p.beta_im != 0) {
        T beta = M::scalar(p.beta_re, p.beta_im);
        EACH(i, count) x[i] = x[i] + beta * M::from(widen(dst[i]));
    }
    if (p.bias.data) {
        Run<const D> bias = p.bias.of(share);
        EACH(i, count) x[i] = x[i] + M::from(widen(bias[i]));
    }
    if (p.activation != NONE)
        EACH(i, count) x[i] = M::activated(x[i], p.activation);
    EACH(i, count) store(&dst[i], x[i]);
}
