// How an Int4Matrix lies in memory. spec/int4.py describes it.
#pragma once

#include "common.cuh"

template <int GROUP> struct Int4Tile {
    static constexpr int COLUMNS = 8, DEPTH = 128, GROUPS = DEPTH / GROUP;
    uint4 codes[32];
    u32 levels[GROUPS][COLUMNS];
};

__device__ inline float scale_of(u32 level) { return __uint_as_float(level & ~15u); }
__device__ inline u32 zero_of(u32 level) { return level & 15; }
