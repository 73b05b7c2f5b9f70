// Turns quantised operands into plain ones. Each result is rows that lie along k.

#include "int4.cuh"

template <class T> struct Int4Tiles {
    const u32* words;
    T* dst;
    // If it is given, the value at k goes to order[k].
    const int* order;
    i64 words_ld, tiles_across, tiles, rows, depth, ld;
};

// 2^23 + x. It takes one quick instruction, where a conversion takes a slow one.
__device__ inline float above_base(u32 x) { return __uint_as_float(0x4b000000 | x); }

// A warp takes one tile.
template <class T, int GROUP>
__global__ void __launch_bounds__(THREADS) unpack_int4(const Int4Tiles<T> p) {
    typedef Int4Tile<GROUP> Tile;
    u32 number = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
    i64 down = number / u32(p.tiles_across), across = number % u32(p.tiles_across);
    i64 row = down * Tile::COLUMNS + lane / 4;
    wait_for_earlier_kernels();
    if (number >= p.tiles || row >= p.rows) return;
    const Tile& tile = reinterpret_cast<const Tile*>(p.words + down * p.words_ld)[across];
    uint4 vector = tile.codes[lane];
    u32 codes[4] = {vector.x, vector.y, vector.z, vector.w};
    UNROLLED(word, 4) {
        u32 level = tile.levels[word * 32 / GROUP][lane / 4];
        struct alignas(16) Eight {
            T values[8];
        } eight;
        UNROLLED(i, 8) {
            u32 code = codes[word] >> (i / 2 * 4 + i % 2 * 16) & 15;
            store(eight.values + i,
                  (above_base(code) - above_base(zero_of(level))) * scale_of(level));
        }
        i64 k = across * Tile::DEPTH + word * 32 + lane % 4 * 8;
        T* line = p.dst + row * p.ld;
        if (!p.order && k + 8 <= p.depth && u64(line + k) % 16 == 0)
            *reinterpret_cast<Eight*>(line + k) = eight;
        else
            UNROLLED(i, 8)
                if (k + i < p.depth) line[p.order ? p.order[k + i] : k + i] = eight.values[i];
    }
}

template <class S> struct Blocks {
    Strided<const S> src;
    Strided<const float> scales;
    Strided<float> dst;
    Tiling tiling;
    i64 rows, depth;
};

// One scale is for HEIGHT rows and 128 values of k. Where dst is the larger, the rest becomes zero.
template <class S, int HEIGHT>
__global__ void __launch_bounds__(THREADS) scale_blocks(const Blocks<S> p) {
    Share share = p.tiling.share();
    wait_for_earlier_kernels();
    EACH(i, share.count) {
        i64 row = share.row, k = share.column + i * share.spacing;
        bool is_inside = row < p.rows && k < p.depth;
        *p.dst.at(0, row, k) =
            is_inside ? widen(*p.src.at(0, row, k)) * *p.scales.at(0, row / HEIGHT, k / 128) : 0;
    }
}

template <class T> struct Permutation {
    Strided<const T> src;
    Strided<T> dst;
    Tiling tiling;
    const int* order;
};

template <class T> __global__ void __launch_bounds__(THREADS) permute(const Permutation<T> p) {
    Share share = p.tiling.share();
    wait_for_earlier_kernels();
    EACH(i, share.count) {
        i64 k = share.column + i * share.spacing;
        *p.dst.at(0, share.row, k) = *p.src.at(0, share.row, p.order[k]);
    }
}
