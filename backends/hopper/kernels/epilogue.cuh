// What becomes of a warp's sums: they are finished in their registers, and then stored.
#pragma once

#include "arithmetic.cuh"
#include "patches.cuh"
#include "scales.cuh"

enum Scaling { UNSCALED, TENSOR, VECTOR, BLOCK };

// The first of a warp's results, and the end of the rows that it may write.
struct Corner {
    int matrix, row, column, end;
};

// Row-major results. SWIGLU's tile has the gates in its first half, and gives half as many results.
// A tile has every SPACING-th row. Over 1, those lie equally far past a sector's start, and the
// tile moves left by as much: so the lines of a result of any width are written as ALIGNED ones.
template <class T, bool ALIGNED, bool ACCUMULATES, bool HAS_BIAS, Scaling SCALING,
          Activation ACTIVATION, int PATCH_WIDTH, int ROW_SPACING>
struct Output {
    static constexpr int SPACING = ROW_SPACING, MOST_MOVED = SPACING > 1 ? 32 / sizeof(T) - 1 : 0;
    static constexpr bool GATED = ACTIVATION == SWIGLU,
                          SCALES = SCALING == TENSOR || SCALING == VECTOR;
    typedef Patch<T, 8, PATCH_WIDTH, ALIGNED> Rows;
    typedef Math<float> M;

    T* data;
    i64 stride, ld, columns, bias_stride;
    const T* bias;
    const float *a_scale, *b_scale;
    double alpha, beta;

    __device__ T* at(Corner corner, int row, int column) const {
        return data + corner.matrix * stride + row * ld + column;
    }

    __device__ Corner moved_left(Corner corner) const {
        corner.column -= u64(at(corner, corner.row, 0)) / sizeof(T) & MOST_MOVED;
        return corner;
    }

    // What lies outside the result is computed from the nearest inside it.
    static __device__ int row_of(Corner corner, int band, int half) {
        int row = band * SLAB + half * 8 + threadIdx.x % WARP / 4;
        return min(corner.row + row * SPACING, corner.end - 1);
    }

    template <class S> __device__ auto block_scales(Corner corner, int steps) const {
        if constexpr (SCALING == BLOCK) {
            BlockScales<S> scales = {};
            scales.of_columns = b_scale + i64(min(corner.column, int(columns) - 1) / 128) * steps;
            UNROLLED(band, S::BANDS)
                UNROLLED(half, 2)
                    scales.of_rows[band][half] = a_scale + i64(row_of(corner, band, half)) * steps;
            scales.start(steps);
            return scales;
        } else {
            return NoBlockScales{};
        }
    }

    // Leaves float32's bits.
    template <class S, bool INTEGERS>
    __device__ void finish(typename S::Sums& sums, Corner corner) const {
        constexpr int GROUPS = S::N / 8 / (1 + GATED);
        int lane = threadIdx.x % WARP;
        float row_scales[S::BANDS][2], factor = alpha, old_factor = beta;
        UNROLLED(band, S::BANDS)
            UNROLLED(half, 2)
                row_scales[band][half] =
                    SCALES ? a_scale[SCALING == VECTOR ? row_of(corner, band, half) : 0] : 1;

        UNROLLED(group, GROUPS)
            UNROLLED(odd, 2) {
                int column = min(corner.column + group * 8 + lane % 4 * 2 + odd, int(columns) - 1);
                if (SPACING > 1) column = max(column, 0);
                float scales[1 + GATED], biases[1 + GATED];
                UNROLLED(up, 1 + GATED) {
                    int of_b = column + up * int(columns);
                    scales[up] = SCALES ? b_scale[SCALING == VECTOR ? of_b : 0] : 1;
                    biases[up] = HAS_BIAS ? widen(bias[corner.matrix * bias_stride + of_b]) : 0;
                }
                UNROLLED(band, S::BANDS)
                    UNROLLED(half, 2) {
                        u32* sum = &sums[band][group * 4 + half * 2 + odd];
                        float x[1 + GATED];
                        UNROLLED(up, 1 + GATED) {
                            u32 bits = sum[up * GROUPS * 4];
                            x[up] = INTEGERS ? float(int(bits)) : __uint_as_float(bits);
                            if (SCALES)
                                x[up] = times(times(x[up], row_scales[band][half]), scales[up]);
                            x[up] = times(x[up], factor);
                            if (ACCUMULATES && old_factor != 0)
                                x[up] +=
                                    times(old_factor,
                                          widen(*at(corner, row_of(corner, band, half), column)));
                            if (HAS_BIAS) x[up] += biases[up];
                        }
                        if (ACTIVATION != NONE) x[0] = M::activated(x[0], ACTIVATION);
                        *sum = __float_as_uint(GATED ? x[0] * x[GATED] : x[0]);
                    }
            }
    }

    template <class S>
    __device__ void write(const typename S::Sums& sums, Corner corner, char* patch) const {
        int lane = threadIdx.x % WARP;
        UNROLLED(band, S::BANDS)
            UNROLLED(half, 2)
                UNROLLED(part, S::N / (1 + GATED) / PATCH_WIDTH) {
                    int row = corner.row + (band * SLAB + half * 8) * SPACING;
                    int column = corner.column + part * PATCH_WIDTH;
                    Rows out = {reinterpret_cast<T*>(patch),
                                at(corner, row, column),
                                ld * SPACING,
                                pieces(corner.end - row, SPACING),
                                int(columns) - column,
                                SPACING > 1 ? max(-column, 0) : 0};
                    UNROLLED(group, PATCH_WIDTH / 8) {
                        const u32* pair =
                            &sums[band][(part * PATCH_WIDTH / 8 + group) * 4 + half * 2];
                        out.put_pair(lane / 4, group * 8 + lane % 4 * 2, __uint_as_float(pair[0]),
                                     __uint_as_float(pair[1]));
                    }
                    out.write();
                }
    }

    // To their places across the diagonal. A result that two tiles write has the same bits in both.
    template <class S>
    __device__ void write_mirrored(const typename S::Sums& sums, Corner corner, char* patch) const {
        constexpr int LINES = 16;
        typedef Patch<T, LINES, 16, ALIGNED> Columns;
        static_assert(Columns::BYTES <= Rows::BYTES);
        int lane = threadIdx.x % WARP;
        UNROLLED(band, S::BANDS)
            UNROLLED(part, S::N / LINES) {
                int row = corner.column + part * LINES, column = corner.row + band * SLAB;
                Columns out = {reinterpret_cast<T*>(patch), at(corner, row, column), ld,
                               corner.end - row, int(columns) - column};
                UNROLLED(i, LINES / 2)
                    store(out.place(i / 4 * 8 + lane % 4 * 2 + i % 2, i / 2 % 2 * 8 + lane / 4),
                          __uint_as_float(sums[band][part * LINES / 2 + i]));
                out.write();
            }
    }
};
