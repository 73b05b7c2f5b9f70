// Tile schedulers. Each numbers the tiles of a result, and walks from one number in even steps.
// Tiles with nearby numbers are computed at one time, so they should share their inputs in L2.
// The tiles of a cluster count as one here.
#pragma once

#include "groups.cuh"

// The tile's matrix, and its number down and across that. A group's matrix starts at row `first`.
struct TileIndex {
    int matrix, down, across, first, end;
};

// All tiles, column by column within each band of rows.
template <int M, int N> struct Rectangle {
    static constexpr bool MIRRORS = false, GROUPED = false;
    static constexpr u32 BAND = 2048 / M;
    u32 batch, rows, columns, number, step;

    __device__ Rectangle(const Ends& all, int m, int n, int first, int step)
        : batch(all.count), rows(pieces(m, M)), columns(pieces(n, N)), number(first), step(step) {}

    __device__ bool next(TileIndex& tile) {
        u32 matrix = number / (rows * columns), rest = number % (rows * columns);
        u32 top = rest / (BAND * columns) * BAND, height = min(rows - top, BAND + 0);
        rest -= top * columns;
        tile = {int(matrix), int(top + rest % height), int(rest / height)};
        number += step;
        return matrix < batch;
    }
};

// The tiles that reach the diagonal or lie below it, row by row within each band of columns.
template <int M, int N> struct Triangle {
    static constexpr bool MIRRORS = true, GROUPED = false;
    static constexpr int BAND = 1536 / N;
    int rows, columns, left = 0, row = 0, skipped, step;

    __device__ Triangle(const Ends&, int m, int n, int first, int step)
        : rows(pieces(m, M)), columns(pieces(n, N)), skipped(first), step(step) {}

    __device__ bool next(TileIndex& tile) {
        while (left < columns) {
            int count = min(min(pieces((row + 1) * M, N), columns) - left, BAND + 0);
            if (skipped < count) {
                tile = {0, row, left + skipped};
                skipped += step;
                return true;
            }
            skipped -= count;
            if (++row == rows) left += BAND, row = left * N / M;
        }
        return false;
    }
};

// Group after group, and column by column within each. A whole warp must walk it.
template <int M, int N> struct Grouped {
    static constexpr bool MIRRORS = false, GROUPED = true;
    const Ends& all;
    GroupSearch<M> search;
    Group group = {};
    u32 columns, number, step;

    __device__ Grouped(const Ends& all, int, int n, int first, int step)
        : all(all), columns(pieces(n, N)), number(first), step(step) {}

    __device__ bool next(TileIndex& tile) {
        int strip = number / columns;
        auto strips = [&] { return pieces(group.end - group.first, M); };
        if (strip >= group.strips_before + strips() && !search.find(all, strip, group))
            return false;
        u32 rest = number - group.strips_before * columns;
        tile = {group.index, int(rest % strips()), int(rest / strips()), group.first, group.end};
        number += step;
        return true;
    }
};
