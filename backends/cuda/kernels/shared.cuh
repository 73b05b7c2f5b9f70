// A block's dynamic shared memory.
#pragma once

#include "common.cuh"

__device__ inline char* shared_memory() {
    extern __shared__ __align__(1024) uint4 memory[];
    return reinterpret_cast<char*>(memory);
}

__device__ inline u32 shared_address(const void* place) {
    return u32(__cvta_generic_to_shared(place));
}
