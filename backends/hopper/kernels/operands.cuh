// How a tile of a or b gets into shared memory, in the form that the tensor cores read.
#pragma once

#include "instructions.cuh"

constexpr int WARP = 32, WARPGROUP = 128;
// In shared memory a line has 128 bytes, and a slab has 64 lines.
constexpr int LINE = 128, SLAB = 64;

// Describes lines of 128 bytes with the 128-byte swizzle, in groups of 8 that lie 1024 bytes apart.
// An operand that does not lie along k goes on after 8192 bytes. An address's high bits tell
// the blocks of a cluster apart.
__device__ inline u64 descriptor(const char* start) {
    return 0x4000004002000000 | (shared_address(start) & 0x3ffff) >> 4;
}

// Where a tile starts. Rows are those of a, or the columns of b.
struct Place {
    int matrix, row, k;
    // The second half of a GATED tile starts this many rows after the first.
    int up;
};

// ROWS rows of one step along k. They come in boxes of BOX rows.
template <class Element, int ROWS, int BOX, bool ALONG_K, bool GATED> struct Operand {
    typedef Element T;
    static constexpr bool TURNED = !ALONG_K;
    static constexpr int BOXES = pieces(ROWS, BOX), DEPTH = LINE / sizeof(T);

    static __device__ int row_of(Place place, int box) {
        bool is_up = GATED && box >= BOXES / 2;
        return place.row + (is_up ? place.up + (box - BOXES / 2) * BOX : box * BOX);
    }

    // Of the rows from a multiple of 64 on, for one of the four `wgmma` of a step.
    static __device__ u64 described(const char* tile, int row, int quarter) {
        return descriptor(tile + row * LINE) + quarter * (ALONG_K ? LINE : SLAB * LINE) / 4 / 16;
    }
};

// Every line starts on a multiple of 16 bytes, so one tensor map reaches them all. A tile that has
// every SPACING-th row needs the map of just those rows.
template <class T, int ROWS, int BOX, bool ALONG_K, bool GATED, int SPACING>
struct Aligned : Operand<T, ROWS, BOX, ALONG_K, GATED> {
    static_assert(SPACING == 1 || (ALONG_K && BOX == ROWS));
    static constexpr int MAPS = SPACING, BYTES = Aligned::BOXES * BOX * LINE;
    static constexpr bool SKEWED = false;

    // BLOCKS that share the tile take turns to load it.
    template <int LOADERS, int BLOCKS>
    static __device__ void load(char* tile, const TensorMap* maps, Barrier& barrier, Place place,
                                int loader) {
        if (loader != 0 || (place.k / Aligned::DEPTH + blockIdx.x) % BLOCKS) return;
        UNROLLED(box, Aligned::BOXES) {
            int row = Aligned::row_of(place, box);
            load_box<BLOCKS>(tile + box * BOX * LINE, maps[row % SPACING], barrier,
                             ALONG_K ? place.k : row, ALONG_K ? row / SPACING : place.k,
                             place.matrix);
        }
    }

    static __device__ void straighten(char*, int) {}
};

// 16-bit lines that start anywhere. Every eighth line has the same skew: its distance from the
// multiple of 16 bytes before it. So each of eight maps loads every eighth line from there, with a
// vector to spare, and a warpgroup then shifts the lines into place.
template <class T, int ROWS, int BOX, bool ALONG_K, bool GATED, int SPACING>
struct Skewed : Operand<T, ROWS, BOX, ALONG_K, GATED> {
    static_assert(BOX == SLAB && sizeof(T) == 2 && SPACING == 1);
    static constexpr int MAPS = 8, PITCH = LINE + 16, VECTORS = LINE / 16;
    static constexpr int BYTES = Skewed::BOXES * SLAB * PITCH;
    static constexpr bool SKEWED = true;

    // BLOCKS that share the tile divide the maps.
    template <int LOADERS, int BLOCKS>
    static __device__ void load(char* tile, const TensorMap* maps, Barrier& barrier, Place place,
                                int loader) {
        UNROLLED(box, Skewed::BOXES)
            UNROLLED(i, MAPS / LOADERS / BLOCKS) {
                int row = Skewed::row_of(place, box);
                int map = loader + (i + blockIdx.x % BLOCKS) * LOADERS;
                load_box<BLOCKS>(tile + (box * SLAB + map * 8) * PITCH, maps[map], barrier,
                                 ALONG_K ? place.k : row, (ALONG_K ? row : place.k) / MAPS,
                                 place.matrix);
            }
    }

    // In place, a line for each thread. Eight neighbours read and write in eight different banks.
    static __device__ void straighten(char* tile, int ld) {
        int thread = threadIdx.x % WARPGROUP, map = thread % 8, line = (thread / 8 + map) % 8;
        u32 skew = map * ld * sizeof(T) % 16;
        UNROLLED(round, pieces(Skewed::BOXES, 2)) {
            int box = 2 * round + thread / SLAB;
            bool has_line = 2 * round + 1 < Skewed::BOXES || thread < SLAB;
            auto src = reinterpret_cast<const uint4*>(tile + (box * SLAB + map * 8 + line) * PITCH);
            auto dst = reinterpret_cast<uint4*>(tile + (box * SLAB + line * 8 + map) * LINE);
            uint4 vectors[VECTORS + 1];
            if (has_line)
                UNROLLED(i, VECTORS + 1) vectors[i] = src[i];
            sync_warpgroup();
            if (has_line)
                UNROLLED(i, VECTORS) dst[i ^ map] = shifted(vectors[i], vectors[i + 1], skew);
        }
    }
};
