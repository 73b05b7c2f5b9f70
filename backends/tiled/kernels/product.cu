// out = activation(alpha * a @ b + beta * out + bias), for products that memory holds back.
//
// A block reads its tiles of a and b into shared memory, multiplies them there, and sends the
// result out through shared memory too. So global memory sees only whole vectors, side by side.
// Every sum is added in a fixed order.

#include "groups.cuh"
#include "int4_core.cuh"

// `extent` counts the elements from the first to the last.
template <class T> struct Matrices {
    T* data;
    i64 stride, ld, extent;
};

template <class T> __device__ inline T scaled(T x, double factor, double) {
    return times(T(factor), x);
}
// A complex product with one would turn an infinity into NaN.
template <class T> __device__ inline Complex<T> scaled(Complex<T> x, double re, double im) {
    return re == 1 && im == 0 ? x : Complex<T>{T(re), T(im)} * x;
}

// Row-major results, and what is done to the sums on their way there.
template <class Element, bool ACCUMULATES, bool HAS_BIAS, Activation ACTIVATION> struct Output {
    typedef Element T;
    typedef typename Wide<T>::type Sum;
    static constexpr bool READS = ACCUMULATES || HAS_BIAS;

    Matrices<T> matrices;
    const T* bias;
    i64 bias_stride;
    double alpha_re, alpha_im, beta_re, beta_im;

    __device__ T* at(i64 matrix, i64 row, i64 column) const {
        return matrices.data + matrix * matrices.stride + row * matrices.ld + column;
    }

    // `old` is the result's place in out. For a group, `column` counts from the first one's bias.
    __device__ Sum finished(Sum x, const T* old, i64 column) const {
        x = scaled(x, alpha_re, alpha_im);
        if (ACCUMULATES && (beta_re != 0 || beta_im != 0))
            x = x + scaled(widen(*old), beta_re, beta_im);
        if (HAS_BIAS) x = x + widen(bias[column]);
        return ACTIVATION == NONE ? x : Math<Sum>::activated(x, ACTIVATION);
    }
};

// Each of `splits` blocks sums `span` of k, and has results of its own, `split_stride` apart.
template <class In, class Out> struct Product {
    Matrices<const In> a, b;
    Out out;
    i64 batch, m, n, k, tiles_down, tiles_across, splits, span, split_stride;
    Ends ends;
};

// The axis of which each product of a batch has only its group's part.
enum Grouping { UNGROUPED, ALONG_M, ALONG_K };

// Takes the last digit, in base `count`, off a block's number.
__device__ inline u32 take_digit(u32& number, u32 count) {
    if (count == 1) return 0;
    u32 digit = number % count;
    number /= count;
    return digit;
}

__device__ inline int at_most(i64 extent, int most) { return extent < most ? int(extent) : most; }

// A block's rows of an input, and their windows along k.
template <class X> struct Strip {
    Window<const typename X::T> first;

    __device__ Strip(const Matrices<const typename X::T>& all, i64 matrix, int matrices, i64 row,
                     int rows, i64 k) {
        i64 skipped = X::ALONG_K ? row * all.ld + k : k * all.ld + row;
        first = {all.data + matrix * all.stride + skipped,
                 all.stride,
                 all.ld,
                 matrices,
                 rows,
                 rows,
                 all.data + all.extent};
    }
    __device__ Window<const typename X::T> window(i64 k, int depth) const {
        Window<const typename X::T> window = first;
        window.data += X::ALONG_K ? k : k * window.ld;
        (X::ALONG_K ? window.width : window.lines) = depth;
        return window;
    }
};

// Shared memory has STAGES pairs of boxes, and then a straightened box for each skewed input.
template <class Core, class S = typename Core::S, class A = typename Core::A,
          class B = typename Core::B>
__device__ inline void sum_along_k(Core& core, Strip<A> a, Strip<B> b, int rows, int columns,
                                   i64 length) {
    constexpr int STAGE = A::BYTES + B::BYTES;
    char* straight_a = shared_memory() + S::STAGES * STAGE;
    char* straight_b = straight_a + (A::SKEWED ? A::BYTES : 0);
    int steps = S::LOOPS ? int((length + S::K - 1) / S::K) : 1;
    wait_for_earlier_kernels();
#pragma unroll(S::LOOPS ? 1 : 2)
    for (int step = -S::STAGES; step < steps; ++step) {
        char* stage = shared_memory() + u32(step + S::STAGES) % S::STAGES * STAGE;
        i64 k = i64(step) * S::K;
        if (step >= 0) {
            int depth = at_most(length - k, S::K);
            wait_for_copies<S::STAGES - 1>();
            __syncthreads();
            if constexpr (A::SKEWED)
                A::template straighten<S::BLOCK>(straight_a, stage, a.window(k, depth));
            if constexpr (B::SKEWED)
                B::template straighten<S::BLOCK>(straight_b, stage + A::BYTES, b.window(k, depth));
            if (A::SKEWED || B::SKEWED) __syncthreads();
            core.multiply(A::SKEWED ? straight_a : stage, B::SKEWED ? straight_b : stage + A::BYTES,
                          rows, columns, depth);
            __syncthreads();
        }
        if (step + S::STAGES < steps) {
            k += S::STAGES * S::K;
            int depth = at_most(length - k, S::K);
            A::template fetch<S::BLOCK>(stage, a.window(k, depth));
            B::template fetch<S::BLOCK>(stage + A::BYTES, b.window(k, depth));
        }
        commit_copies();
    }
}

template <class S, class A, class B>
__device__ inline void sum_along_k(Direct<S, A, B>& core, Strip<A> a, Strip<B> b, int, int,
                                   i64 length) {
    wait_for_earlier_kernels();
    core.sum_along_k(a.first, b.first, length);
    admit_next_kernel();
}

template <class S, class A, class B, int GROUP>
__device__ inline void sum_along_k(Int4<S, A, B, GROUP>& core, Strip<A> a, Strip<B> b, int, int,
                                   i64 length) {
    core.sum_along_k(a.first, b.first, length);
    admit_next_kernel();
}

// `Results` is the box of the results, or that of each slice's sums if there are several slices.
template <class Core, class Results, class Out, Grouping GROUPING>
__global__ void __launch_bounds__(Core::S::BLOCK, Core::S::RESIDENT)
    product(const Product<typename Core::A::T, Out> p) {
    typedef typename Core::S S;
    typedef typename Core::Sum Sum;
    u32 number = blockIdx.x;
    i64 column = i64(take_digit(number, p.tiles_across)) * S::N;
    i64 row = i64(take_digit(number, p.tiles_down)) * S::M;
    i64 split = S::LOOPS ? take_digit(number, p.splits) : 0;
    i64 matrix = i64(number) * S::MATRICES, k = split * p.span;
    i64 end = p.m, length = min(p.k - k, p.span);
    if (GROUPING) wait_for_earlier_kernels();
    if constexpr (GROUPING == ALONG_M) {
        p.ends.zero_the_rest(p.out.matrices.data, p.out.matrices.ld, p.n, S::BLOCK);
        Group group;
        if (!GroupSearch<S::M>().find(p.ends, row / S::M, group)) return;
        matrix = group.index, row += group.first - i64(group.strips_before) * S::M, end = group.end;
    } else if constexpr (GROUPING == ALONG_K) {
        k = p.ends.of_first(matrix), length = p.ends.of_first(matrix + 1) - k;
    }
    // The grid is that of the largest m in a range.
    if (row >= end) return;
    Window<typename Out::T> out = {
        p.out.at(matrix, row, column) + split * p.split_stride,
        p.out.matrices.stride,
        p.out.matrices.ld,
        S::MATRICES > 1 ? at_most(p.batch - matrix, S::MATRICES) : 1,
        at_most(end - row, S::M),
        at_most(p.n - column, S::N),
    };
    auto is_inside = [&](int g, int i, int j) {
        return g < out.matrices && i < out.lines && j < out.width;
    };
    auto address = [&](int g, int i, int j) { return out.data + g * out.stride + i * out.ld + j; };

    Core core;
    Strip<typename Core::A> a = {p.a, matrix, out.matrices, row, out.lines, k};
    Strip<typename Core::B> b = {p.b, matrix, out.matrices, column, out.width, k};
    sum_along_k(core, a, b, out.lines, out.width, length);

    if (GROUPING) column += matrix * p.out.bias_stride;
    char* box = shared_memory();
    if constexpr (S::SLICES == 1) {
        core.for_each_sum([&](int, int g, int i, int j, Sum sum) {
            if (Out::READS ? is_inside(g, i, j) : Results::HAS_ALL_COLUMNS || j < out.width)
                store(Results::place(box, out, g, i, j),
                      p.out.finished(sum, address(g, i, j), column + j));
        });
        __syncthreads();
        Results::template write<S::BLOCK>(box, out);
    } else {
        Sum* sums = reinterpret_cast<Sum*>(box);
        core.for_each_sum([&](int slice, int g, int i, int j, Sum sum) {
            sums[Results::index(g * S::SLICES + slice, i, j)] = sum;
        });
        __syncthreads();
        for (u32 at = threadIdx.x; at < S::MATRICES * S::M * S::N; at += S::BLOCK) {
            int g = at / (S::M * S::N), i = at / S::N % S::M, j = at % S::N;
            if (!is_inside(g, i, j)) continue;
            Sum sum = {};
#pragma unroll 16
            for (int slice = 0; slice < S::SLICES; ++slice)
                sum = sum + sums[Results::index(g * S::SLICES + slice, i, j)];
            store(address(g, i, j), p.out.finished(sum, address(g, i, j), column + j));
        }
    }
}

// `sums` has packed matrices of `rows` x n, of which m rows are used.
template <class Out> struct Splits {
    const typename Out::Sum* sums;
    Out out;
    i64 batch, m, rows, n, splits, split_stride;
};

// Adds up what `product` has left for each split. TEAM threads share one result.
template <class Out, int TEAM>
__global__ void __launch_bounds__(THREADS) add_splits(const Splits<Out> p) {
    typedef typename Out::Sum Sum;
    constexpr int RESULTS = THREADS / TEAM;
    __shared__ Sum shares[THREADS];
    u32 at = blockIdx.x * RESULTS + threadIdx.x % RESULTS, matrix = at;
    u32 column = take_digit(matrix, p.n), row = take_digit(matrix, p.rows);
    bool is_inside = matrix < p.batch && row < p.m;
    Sum sum = {};
    wait_for_earlier_kernels();
#pragma unroll 8
    for (int split = threadIdx.x / RESULTS; is_inside && split < p.splits; split += TEAM)
        sum = sum + p.sums[split * p.split_stride + at];
    shares[threadIdx.x] = sum;
    __syncthreads();
    if (!is_inside || threadIdx.x >= RESULTS) return;
    UNROLLED(member, TEAM - 1) sum = sum + shares[(member + 1) * RESULTS + threadIdx.x];
    typename Out::T* place = p.out.at(matrix, row, column);
    store(place, p.out.finished(sum, place, column));
}
