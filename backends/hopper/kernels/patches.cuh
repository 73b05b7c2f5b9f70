// A warp's results go out through a patch of shared memory, so that global memory sees whole
// vectors side by side, wherever its lines start.
#pragma once

#include "operands.cuh"

// Each line lies as far past a multiple of 16 bytes as it will in global memory.
template <class T, int LINES, int WIDTH, bool ALIGNED> struct Patch {
    static constexpr int EACH_VECTOR = 16 / sizeof(T), VECTORS = WIDTH / EACH_VECTOR;
    static constexpr int PITCH = WIDTH + EACH_VECTOR, BYTES = LINES * PITCH * sizeof(T);
    // A write to part of a 32-byte sector is slow, so each end of a line fills its sector in one.
    static constexpr int UNIT = ALIGNED ? EACH_VECTOR : 2 * EACH_VECTOR;
    T *shared, *global;
    i64 ld;
    // Of the result, from `global` on. Either may be negative, or more than the patch has.
    int lines, width;
    // The columns that lie left of the result's first.
    int start = 0;

    __device__ u32 phase(int line) const {
        return ALIGNED ? 0 : u32(u64(global)) / u32(sizeof(T)) + line * u32(ld);
    }
    __device__ T* place(int line, int column) const {
        return shared + line * PITCH + phase(line) % EACH_VECTOR + column;
    }

    // At an even column.
    __device__ void put_pair(int line, int column, float first, float second) const {
        if constexpr (ALIGNED) {
            store_pair(place(line, column), first, second);
        } else {
            store(place(line, column), first);
            store(place(line, column + 1), second);
        }
    }

    // A line's whole units lie from `head` to `tail`.
    struct Cuts {
        int head, tail, end;
    };
    __device__ Cuts cuts(int line) const {
        int end = line < min(lines, LINES + 0) ? max(min(width, WIDTH + 0), 0) : 0;
        int head = min(start + int(-(phase(line) + start) % UNIT), end);
        return {head, end - (end - head) % UNIT, end};
    }

    __device__ void write() const {
        constexpr bool IN_BULK = WIDTH * sizeof(T) >= LINE;
        int lane = threadIdx.x % WARP;
        if (IN_BULK) publish_shared_writes();
        __syncwarp();
        IN_BULK ? write_in_bulk(lane) : write_vectors(lane);
        if (!ALIGNED || start || (width < WIDTH && width % UNIT)) write_ends(lane);
        if (IN_BULK) wait_for_stores();
        __syncwarp();
    }

    __device__ void write_in_bulk(int line) const {
        Cuts at = cuts(line);
        if (at.head < at.tail)
            store_run(global + line * ld + at.head, place(line, at.head),
                      (at.tail - at.head) * sizeof(T));
    }

    __device__ void write_vectors(u32 lane) const {
        UNROLLED(i, pieces(LINES * VECTORS, WARP)) {
            int line = (i * WARP + lane) / VECTORS;
            int column = cuts(line).head + (i * WARP + lane) % VECTORS * EACH_VECTOR;
            if (column < cuts(line).tail)
                *reinterpret_cast<uint4*>(global + line * ld + column) =
                    *reinterpret_cast<const uint4*>(place(line, column));
        }
    }

    __device__ void write_ends(u32 lane) const {
#pragma unroll 4
        for (int first = 0; first < LINES; first += WARP / UNIT) {
            int line = first + lane / UNIT, i = lane % UNIT;
            Cuts at = cuts(line);
            if (start + i < at.head) global[line * ld + start + i] = *place(line, start + i);
            if (at.tail + i < at.end) global[line * ld + at.tail + i] = *place(line, at.tail + i);
        }
    }
};
