// Direct's way to multiply, with an Int4Matrix for b.
#pragma once

#include "cores.cuh"
#include "int4.cuh"

// Two of the number whose last bit is worth 1. With a code in its low bits, it is that much more.
__device__ constexpr u32 bases(float16) { return 0x64006400; }
__device__ constexpr u32 bases(bfloat16) { return 0x43004300; }

// The tensor cores get each code less its zero, which is exact. Scales meet float32 sums.
template <class S, class A, class B, int GROUP> struct Int4 : Direct<S, A, B> {
    typedef typename A::T T;
    typedef Int4Tile<GROUP> Tile;
    typedef Window<const T> Rows;
    static constexpr int DOWN = pieces(S::M, 16), ACROSS = S::N / 8, WORDS = GROUP / 32;
    static_assert(S::K == S::SLICES * Tile::DEPTH);

    struct Weights {
        uint4 codes[ACROSS];
        u32 levels[ACROSS][Tile::GROUPS];
    };
    // `ld` is such that each eighth row of b starts a row of tiles.
    static __device__ Weights read_weights(const Rows& b, i64 k, i64 length) {
        Weights w;
        UNROLLED(j, ACROSS) {
            const Tile& tile = reinterpret_cast<const Tile*>(
                b.data + min(8 * j, (b.lines - 1) & ~7) * b.ld)[k / Tile::DEPTH];
            w.codes[j] = read_vector<B::READ_ONCE>(tile.codes + threadIdx.x % 32, k < length);
            UNROLLED(group, Tile::GROUPS)
                w.levels[j][group] = k < length ? tile.levels[group][threadIdx.x % 32 / 4] : 0;
        }
        return w;
    }

    __device__ void add_group(const uint4 (&x)[S::M / 8][4], uint4 vector, u32 level, int group,
                              int j) {
        u32 codes[4] = {vector.x, vector.y, vector.z, vector.w};
        u32 zeros = bases(T{}) | zero_of(level) * 0x10001;
        float sums[DOWN][4] = {};
        UNROLLED(word, WORDS) {
            int v = group * WORDS + word;
            u32 y[4];
            UNROLLED(pair, 4)
                y[pair] = difference(T{}, masked(codes[v] >> 4 * pair, 0xf000f, bases(T{})), zeros);
            UNROLLED(i, DOWN) {
                uint4 upper = x[2 * i][v], lower = x[smaller(2 * i + 1, S::M / 8 - 1)][v];
                mma(T{}, sums[i], {upper.x, lower.x, upper.y, lower.y}, y[0], y[1]);
                mma(T{}, sums[i], {upper.z, lower.z, upper.w, lower.w}, y[2], y[3]);
            }
        }
        // A lane's sums are in other columns than its codes.
        UNROLLED(odd, 2) {
            float scale =
                scale_of(__shfl_sync(0xffffffff, int(level), threadIdx.x % 4 * 8 + 4 * odd));
            UNROLLED(i, S::M / 8)
                this->sums[0][i / 2][j][i % 2 * 2 + odd] += scale * sums[i / 2][i % 2 * 2 + odd];
        }
    }

    __device__ void sum_along_k(const Rows& a, const Rows& b, i64 length) {
        i64 k = threadIdx.x / 32 * Tile::DEPTH;
        // An Int4Matrix never changes, so it can be read while the kernel before this one runs.
        Weights next = read_weights(b, k, length);
        wait_for_earlier_kernels();
        uint4 x[S::M / 8][4], next_x[S::M / 8][4];
        Int4::template read<false>(next_x, a, k + threadIdx.x % 4 * 8, length);
#pragma unroll 1
        for (; k < length; k += S::K) {
            Weights now = next;
            UNROLLED(i, S::M / 2) x[i / 4][i % 4] = next_x[i / 4][i % 4];
            next = read_weights(b, k + S::K, length);
            Int4::template read<false>(next_x, a, k + S::K + threadIdx.x % 4 * 8, length);
            UNROLLED(j, ACROSS)
                UNROLLED(group, Tile::GROUPS)
                    add_group(x, now.codes[j], now.levels[j][group], group, j);
        }
    }
};
