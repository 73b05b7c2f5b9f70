// Tile schedulers. Each numbers the tiles of a result, and walks from one number in even steps.
// Tiles with nearby numbers are computed at one time, so they should share their inputs in L2.
// The tiles of a cluster count as one here.
#pragma once

#include "common.cuh"

// The tile's matrix, and its number down and across that.
struct TileIndex {
    int matrix, down, across;
};

// All tiles, column by column within each group of rows.
template <int M, int N> struct Rectangle {
    static constexpr bool MIRRORS = false;
    static constexpr u32 GROUP = 2048 / M;
    u32 batch, rows, columns, number, step;

    __device__ Rectangle(int batch, int m, int n, int first, int step)
        : batch(batch), rows(pieces(m, M)), columns(pieces(n, N)), number(first), step(step) {}

    __device__ bool next(TileIndex& tile) {
        u32 matrix = number / (rows * columns), rest = number % (rows * columns);
        u32 top = rest / (GROUP * columns) * GROUP, height = min(rows - top, GROUP + 0);
        rest -= top * columns;
        tile = {int(matrix), int(top + rest % height), int(rest / height)};
        number += step;
        return matrix < batch;
    }
};

// The tiles that reach the diagonal or lie below it, row by row within each group of columns.
template <int M, int N> struct Triangle {
    static constexpr bool MIRRORS = true;
    static constexpr int GROUP = 1536 / N;
    int rows, columns, left = 0, row = 0, skipped, step;

    __device__ Triangle(int, int m, int n, int first, int step)
        : rows(pieces(m, M)), columns(pieces(n, N)), skipped(first), step(step) {}

    __device__ bool next(TileIndex& tile) {
        while (left < columns) {
            int count = min(min(pieces((row + 1) * M, N), columns) - left, GROUP + 0);
            if (skipped < count) {
                tile = {0, row, left + skipped};
                skipped += step;
                return true;
            }
            skipped -= count;
            if (++row == rows) left += GROUP, row = left * N / M;
        }
        return false;
    }
};
