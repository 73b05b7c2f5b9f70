// The ways to multiply a block's tiles. Each holds its thread's sums.
#pragma once

#include "arithmetic.cuh"
#include "staging.cuh"

// A block multiplies MATRICES tiles of M x N x K at a time. A thread or warp has PART_M x PART_N of
// the sums, over one of SLICES shares of k. STAGES tiles along k are in flight, if there are
// several.
template <int MATRICES_, int M_, int N_, int K_, int PART_M_, int PART_N_, int SLICES_, int BLOCK_,
          int STAGES_, bool LOOPS_, int RESIDENT_>
struct Tile {
    static constexpr int MATRICES = MATRICES_, M = M_, N = N_, K = K_;
    static constexpr int PART_M = PART_M_, PART_N = PART_N_, SLICES = SLICES_;
    static constexpr int BLOCK = BLOCK_, STAGES = STAGES_, RESIDENT = RESIDENT_;
    static constexpr bool LOOPS = LOOPS_;
    static constexpr int DOWN = pieces(M, PART_M), ACROSS = pieces(N, PART_N);
    static constexpr int PARTS = MATRICES * SLICES * DOWN * ACROSS;

    struct Part {
        int matrix, slice, down, across;
    };
    // Calls job(round, part) for each of this thread's parts, which it shares with LANES - 1 more.
    template <int LANES, class Job> static __device__ void for_each_part(Job job) {
        constexpr int TEAMS = BLOCK / LANES;
        UNROLLED(round, pieces(PARTS, TEAMS)) {
            u32 number = round * TEAMS + threadIdx.x / LANES;
            u32 row = number / ACROSS, tile = row / DOWN;
            if ((round + 1) * TEAMS <= PARTS || number < PARTS)
                job(round, Part{int(MATRICES > 1 ? tile / SLICES : 0), int(tile % SLICES),
                                int(row % DOWN), int(number % ACROSS)});
        }
    }
};

template <class T> __device__ inline void multiply_add(T& sum, T x, T y) { sum = fma(x, y, sum); }
template <class T>
__device__ inline void multiply_add(Complex<T>& sum, Complex<T> x, Complex<T> y) {
    sum.re = fma(-x.im, y.im, fma(x.re, y.re, sum.re));
    sum.im = fma(x.im, y.re, fma(x.re, y.im, sum.im));
}

// The ordinary cores: any type, and tiles of any size. A part is a thread's.
template <class Shape, class InputA, class InputB> struct Fma {
    typedef Shape S;
    typedef InputA A;
    typedef InputB B;
    typedef typename Wide<typename A::T>::type Sum;
    static constexpr int ROUNDS = pieces(S::PARTS, S::BLOCK), DEPTH = S::K / S::SLICES;
    // A slice has this many adjacent values of k, so that they can be read as one vector.
    static constexpr int ADJACENT =
        A::ALONG_K && B::ALONG_K && DEPTH * A::SIZE % 16 == 0 ? 16 / A::SIZE : 1;

    Sum sums[ROUNDS][S::PART_M][S::PART_N] = {};

    // Adjacent rows make a vector. Rows that are lines alternate, to spread over the banks.
    static __device__ int row(int down, int i) {
        return A::ALONG_K ? i * S::DOWN + down : down * S::PART_M + i;
    }
    static __device__ int column(int across, int j) {
        return B::ALONG_K ? j * S::ACROSS + across : across * S::PART_N + j;
    }
    template <class X, int ROWS, int PART>
    static __device__ Sum read(const char* box, int matrix, int row, int k) {
        Sum x = widen(*X::at(box, matrix, ROWS % PART ? min(row, ROWS - 1) : row, k));
        return X::CONJUGATED ? conjugate(x) : x;
    }

    __device__ void multiply(const char* a, const char* b, int, int, int) {
        S::template for_each_part<1>([&](int round, typename S::Part part) {
#pragma unroll 16
            for (int step = 0; step < DEPTH; ++step) {
                int k = (step / ADJACENT * S::SLICES + part.slice) * ADJACENT + step % ADJACENT;
                Sum x[S::PART_M], y[S::PART_N];
                UNROLLED(i, S::PART_M)
                    x[i] = read<A, S::M, S::PART_M>(a, part.matrix, row(part.down, i), k);
                UNROLLED(j, S::PART_N)
                    y[j] = read<B, S::N, S::PART_N>(b, part.matrix, column(part.across, j), k);
                UNROLLED(i, S::PART_M)
                    UNROLLED(j, S::PART_N) multiply_add(sums[round][i][j], x[i], y[j]);
            }
        });
    }

    // Calls take(slice, matrix, row, column, sum). A sum that underflowed to -0 becomes 0, as it
    // would by itself if the tile happened to pad k.
    template <class Take> __device__ void for_each_sum(Take take) const {
        S::template for_each_part<1>([&](int round, typename S::Part part) {
            UNROLLED(i, S::PART_M)
                UNROLLED(j, S::PART_N) {
                    int r = row(part.down, i), c = column(part.across, j);
                    if ((S::M % S::PART_M == 0 || r < S::M) && (S::N % S::PART_N == 0 || c < S::N))
                        take(part.slice, part.matrix, r, c, sums[round][i][j] + Sum{});
                }
        });
    }
};

// The tensor cores: 16-bit types, and tiles in multiples of 8. A part is a warp's.
template <class Shape, class InputA, class InputB> struct Mma {
    typedef Shape S;
    typedef InputA A;
    typedef InputB B;
    typedef float Sum;
    static constexpr int DOWN = pieces(S::PART_M, 16), ACROSS = S::PART_N / 8;
    static_assert(S::K % (16 * S::SLICES) == 0);

    Sum sums[pieces(S::PARTS, S::BLOCK / 32)][DOWN][ACROSS][4] = {};

    // A lane's part in reading 8 x 8 blocks. Past ROWS the last block repeats, for sums that are
    // dropped.
    template <class X, int ROWS>
    static __device__ const typename X::T* block(const char* box, int matrix, int row, int k) {
        int line = threadIdx.x % 8;
        row = ROWS ? min(row, ROWS - 8) : row;
        return X::ALONG_K ? X::at(box, matrix, row + line, k) : X::at(box, matrix, row, k + line);
    }

    // Only `rows` x `columns` x `depth` of the tile lie inside the operands.
    __device__ void multiply(const char* a, const char* b, int rows, int columns, int depth) {
        S::template for_each_part<32>([&](int round, typename S::Part part) {
            int row = part.down * S::PART_M, column = part.across * S::PART_N, k = part.slice * 16;
            if (row >= rows || column >= columns) return;
            constexpr int M = S::M % S::PART_M || S::PART_M % 16 ? S::M : 0;
            constexpr int N = S::N % S::PART_N || S::PART_N % 16 ? S::N : 0;
            int second = threadIdx.x & 8, lower = (threadIdx.x & 16) / 2;
            const typename A::T *from_a[DOWN], *from_b[pieces(ACROSS, 2)];
            UNROLLED(i, DOWN)
                from_a[i] = block<A, M>(a, part.matrix, row + second + 16 * i, k + lower);
            UNROLLED(j, pieces(ACROSS, 2))
                from_b[j] = block<B, N>(b, part.matrix, column + lower + 16 * j, k + second);
            UNROLLED(step, S::K / S::SLICES / 16) {
                if (S::SLICES == 1 && step * 16 >= depth) break;
                u32 x[DOWN][4], y[4];
                UNROLLED(i, DOWN)
                    load_fragments<!A::ALONG_K>(x[i],
                                                from_a[i] + A::offset(0, step * S::SLICES * 16));
                UNROLLED(j, ACROSS) {
                    if (j % 2 == 0)
                        load_fragments<!B::ALONG_K>(y, from_b[j / 2] +
                                                           B::offset(0, step * S::SLICES * 16));
                    UNROLLED(i, DOWN)
                        mma(typename A::T{}, sums[round][i][j], x[i], y[j % 2 * 2],
                            y[j % 2 * 2 + 1]);
                }
            }
        });
    }

    template <class Take> __device__ void for_each_sum(Take take) const {
        int lane = threadIdx.x % 32;
        S::template for_each_part<32>([&](int round, typename S::Part part) {
            UNROLLED(i, S::PART_M / 8)
                UNROLLED(j, ACROSS) {
                    int row = part.down * S::PART_M + 8 * i,
                        column = part.across * S::PART_N + 8 * j;
                    if ((S::M % S::PART_M == 0 || row < S::M) &&
                        (S::N % S::PART_N == 0 || column < S::N))
                        UNROLLED(e, 2)
                            take(part.slice, part.matrix, row + lane / 4, column + lane % 4 * 2 + e,
                                 sums[round][i / 2][j][i % 2 * 2 + e]);
                }
        });
    }
};

// The tensor cores again, fed straight from global memory, with no barrier on the way. Both inputs
// must lie along k in whole vectors. Each warp has all of the tile, over its slice of k.
template <class S, class A, class B> struct Direct : Mma<S, A, B> {
    typedef Window<const typename A::T> Rows;
    static constexpr int VECTORS = S::K / S::SLICES / 32;

    // Four lanes share a row. Past the last row that one repeats, for sums that are dropped.
    template <bool ONCE, int GROUPS>
    static __device__ void read(uint4 (&x)[GROUPS][VECTORS], const Rows& rows, i64 k, i64 length) {
        UNROLLED(i, GROUPS)
            UNROLLED(v, VECTORS) {
                int row = min(8 * i + int(threadIdx.x % 32 / 4), rows.lines - 1);
                x[i][v] =
                    read_vector<ONCE>(rows.data + row * rows.ld + k + 32 * v, k + 32 * v < length);
            }
    }

    // A lane's 8 values of k are not those that `mma` expects, but they are the same for a and b.
    __device__ void sum_along_k(const Rows& a, const Rows& b, i64 length) {
        i64 first = threadIdx.x / 32 * VECTORS * 32 + threadIdx.x % 4 * 8;
        uint4 x[S::M / 8][VECTORS], y[S::N / 8][VECTORS];
#pragma unroll 1
        for (i64 k = 0; k < length; k += S::K) {
            read<B::READ_ONCE>(y, b, first + k, length);
            read<A::READ_ONCE>(x, a, first + k, length);
            UNROLLED(v, VECTORS)
                UNROLLED(i, pieces(S::M, 16))
                    UNROLLED(j, S::N / 8) {
                        uint4 upper = x[2 * i][v], lower = x[smaller(2 * i + 1, S::M / 8 - 1)][v];
                        float (&sums)[4] = this->sums[0][i][j];
                        mma(typename A::T{}, sums, {upper.x, lower.x, upper.y, lower.y}, y[j][v].x,
                            y[j][v].y);
                        mma(typename A::T{}, sums, {upper.z, lower.z, upper.w, lower.w}, y[j][v].z,
                            y[j][v].w);
                    }
        }
    }
};
