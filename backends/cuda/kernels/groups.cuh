// Groups of rows, whose ends only the GPU knows. A whole warp makes each call.
#pragma once

#include "common.cuh"

constexpr u32 ALL_LANES = 0xffffffff;

struct Group {
    int index, first, end;
    // The strips of the groups before it. A strip is a tile's height of one group's rows.
    int strips_before;
};

// Each end is clamped between the one before it and `rows`, so no value leads outside the operands.
struct Ends {
    const int* values;
    i64 count, rows;

    // Where the first `groups` of them end.
    __device__ int of_first(int groups) const {
        int end = 0;
        for (int i = threadIdx.x % 32; i < groups; i += 32) end = max(end, values[i]);
        UNROLLED(bit, 5) end = max(end, __shfl_xor_sync(ALL_LANES, end, 1 << bit));
        return min(end, int(rows));
    }

    // The rows that are in no group. The first `threads` of every block share the work.
    template <class T>
    __device__ void zero_the_rest(T* out, i64 ld, int columns, int threads) const {
        for (i64 row = i64(of_first(count)) + blockIdx.x; row < rows; row += gridDim.x)
            for (int column = threadIdx.x; column < columns; column += threads)
                out[row * ld + column] = T{};
    }
};

// `start`, joined with x of each lane before this one.
template <class Join> __device__ inline int scan_lanes(int start, int x, Join join) {
    int lane = threadIdx.x % 32;
    UNROLLED(bit, 5) {
        int other = __shfl_sync(ALL_LANES, x, (lane - (1 << bit)) & 31);
        if (lane >= 1 << bit) x = join(x, other);
    }
    x = __shfl_sync(ALL_LANES, x, (lane - 1) & 31);
    return lane ? join(start, x) : start;
}

// Finds the group of each of a rising series of strips.
template <int HEIGHT> struct GroupSearch {
    static constexpr int EACH_LANE = 4;
    // The groups that lie behind it for good, with their rows and strips.
    int groups = 0, rows = 0, strips = 0;

    __device__ bool find(const Ends& all, int strip, Group& found) {
        for (; groups < all.count; groups += 32 * EACH_LANE) {
            int mine = groups + threadIdx.x % 32 * EACH_LANE, ends[EACH_LANE + 1] = {};
            UNROLLED(i, EACH_LANE) {
                int end = mine + i < all.count ? all.values[mine + i] : 0;
                ends[i + 1] = max(ends[i], min(end, int(all.rows)));
            }
            ends[0] = scan_lanes(rows, ends[EACH_LANE], [](int x, int y) { return max(x, y); });
            int count = 0;
            UNROLLED(i, EACH_LANE) {
                ends[i + 1] = max(ends[i + 1], ends[0]);
                count += pieces(ends[i + 1] - ends[i], HEIGHT);
            }
            int before = scan_lanes(strips, count, [](int x, int y) { return x + y; });
            // The last group that starts at the strip or before it has it, unless all end sooner.
            u32 lanes = __ballot_sync(ALL_LANES, before <= strip);
            UNROLLED(i, EACH_LANE) {
                if (before <= strip) found = {mine + i, ends[i], ends[i + 1], before};
                before += pieces(ends[i + 1] - ends[i], HEIGHT);
            }
            before = __shfl_sync(ALL_LANES, before, 31);
            if (strip < before) {
                auto shared = [&](int x) { return __shfl_sync(ALL_LANES, x, 31 - __clz(lanes)); };
                found = {shared(found.index), shared(found.first), shared(found.end),
                         shared(found.strips_before)};
                return true;
            }
            rows = __shfl_sync(ALL_LANES, ends[EACH_LANE], 31), strips = before;
        }
        return false;
    }
};
