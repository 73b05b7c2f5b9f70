// dst = activation(alpha * a_scale * b_scale * src + beta * dst + bias)

#include "arithmetic.cuh"

template <class S, class D> struct Terms {
    Strided<const S> src;
    Strided<const D> bias;
    Strided<const float> a_scale, b_scale;
    Strided<const int> a_exponents, b_exponents;
};

// For SWIGLU there are two HALVES: the gates, and what they multiply.
template <class S, class D, int HALVES> struct Epilogue {
    Strided<D> dst;
    Terms<S, D> halves[HALVES];
    Tiling tiling;
    i64 activation, exponent_offset;
    double alpha_re, alpha_im, beta_re, beta_im;
};

// One operand at a time, so that a thread's reads of it are in flight together.
template <class T, class S, class D, int HALVES>
__device__ inline void add_up(T (&x)[PER_THREAD], const Epilogue<S, D, HALVES>& p,
                              const Terms<S, D>& terms, Share share) {
    typedef Math<T> M;
    int count = share.count;
    Run<D> dst = p.dst.of(share);
    if (terms.src.data) {
        Run<const S> src = terms.src.of(share);
        EACH(i, count) x[i] = M::from(widen(src[i]));
        if (terms.a_exponents.data) {
            Run<const int> a = terms.a_exponents.of(share), b = terms.b_exponents.of(share);
            EACH(i, count) x[i] = M::shifted(x[i], a[i] + b[i] - int(p.exponent_offset));
        }
        if (terms.a_scale.data) {
            Run<const float> a = terms.a_scale.of(share), b = terms.b_scale.of(share);
            EACH(i, count) x[i] = M::scaled(M::scaled(x[i], a[i]), b[i]);
        }
        // A complex product with one would turn an infinity into NaN.
        if (p.alpha_re != 1 || p.alpha_im != 0) {
            T alpha = M::scalar(p.alpha_re, p.alpha_im);
            EACH(i, count) x[i] = times(alpha, x[i]);
        }
    }
    if (p.beta_re == 1 && p.beta_im == 0) {
        EACH(i, count) x[i] = x[i] + M::from(widen(dst[i]));
    } else if (p.beta_re != 0 || p.beta_im != 0) {
        T beta = M::scalar(p.beta_re, p.beta_im);
        EACH(i, count) x[i] = x[i] + times(beta, M::from(widen(dst[i])));
    }
    if (terms.bias.data) {
        Run<const D> bias = terms.bias.of(share);
        EACH(i, count) x[i] = x[i] + M::from(widen(bias[i]));
    }
}

template <class S, class D, int HALVES>
__global__ void __launch_bounds__(THREADS) epilogue(Epilogue<S, D, HALVES> p) {
    typedef typename Wide<D>::type T;
    Share share = p.tiling.share();
    Run<D> dst = p.dst.of(share);
    wait_for_earlier_kernels();

    T x[HALVES][PER_THREAD] = {};
    UNROLLED(half, HALVES) add_up(x[half], p, p.halves[half], share);
    if (p.activation != NONE)
        EACH(i, share.count) x[0][i] = Math<T>::activated(x[0][i], p.activation);
    EACH(i, share.count) store(&dst[i], HALVES == 2 ? x[0][i] * x[HALVES - 1][i] : x[0][i]);
}
