// Scales that change along k, and so cannot wait for the epilogue.
#pragma once

#include "operands.cuh"

struct NoBlockScales {
    static constexpr bool EXIST = false;
};

// fp8's. One is for a step along k, and for a row of a or 128 columns of b.
template <class S> struct BlockScales {
    static_assert(128 % S::N == 0);
    static constexpr bool EXIST = true;
    const float *of_rows[S::BANDS][2], *of_columns;
    struct Step {
        float rows[S::BANDS][2], columns;
    } now, next;

    // A sector has 8 scales. Fetched only at their turn, each 8 would stall the loop.
    __device__ void start(int steps) {
        for (int step = threadIdx.x % 4 * 8; step < steps; step += 32) {
            prefetch_sector(of_columns + step);
            UNROLLED(band, S::BANDS)
                UNROLLED(half, 2) prefetch_sector(of_rows[band][half] + step);
        }
        read_ahead(0);
    }

    __device__ void read_ahead(int step) {
        now = next;
        next.columns = of_columns[step];
        UNROLLED(band, S::BANDS)
            UNROLLED(half, 2) next.rows[band][half] = of_rows[band][half][step];
    }

    // Leaves zeros in `step_sums`.
    __device__ void add(typename S::Sums& sums, typename S::Sums& step_sums) const {
        UNROLLED(band, S::BANDS)
            UNROLLED(i, S::N / 2) {
                float sum =
                    fmaf(__uint_as_float(step_sums[band][i]),
                         now.rows[band][i / 2 % 2] * now.columns, __uint_as_float(sums[band][i]));
                sums[band][i] = __float_as_uint(sum), step_sums[band][i] = 0;
            }
    }
};
