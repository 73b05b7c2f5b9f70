// The instructions that C++ has no words for. All but the copies need compute capability 8.
#pragma once

#include "shared.cuh"

// Starts to fill SIZE aligned bytes of shared memory: the first `valid` from src, the rest with 0.
// Behind an `if` in place of `wanted`, the compiler would work out each address afresh.
template <int SIZE, bool THROUGH_L1>
__device__ inline void copy_async(char* dst, const char* src, int valid, bool wanted) {
#if __CUDA_ARCH__ >= 800
#define COPY(cache)                                                                                \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0;"                                           \
                 "@p cp.async." cache ".shared.global.L2::128B [%0], [%1], %2, %3; }"              \
                 :                                                                                 \
                 : "r"(shared_address(dst)), "l"(src), "n"(SIZE), "r"(valid), "r"(int(wanted)))
    if constexpr (SIZE == 16 && !THROUGH_L1)
        COPY("cg");
    else
        COPY("ca");
#else
    if (!wanted) return;
    struct alignas(SIZE) Chunk {
        u32 words[SIZE / 4];
    };
    if (valid == SIZE)
        *reinterpret_cast<Chunk*>(dst) = *reinterpret_cast<const Chunk*>(src);
    else
        copy_partly<SIZE>(dst, src, valid);
#endif
}

// 16 aligned bytes, or zeros. What is read only ONCE is kept out of L1.
template <bool ONCE> __device__ inline uint4 read_vector(const void* src, bool wanted) {
    uint4 x = {};
#define READ(hints)                                                                                \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0;"                                           \
                 "@p ld.global" hints ".v4.u32 {%0, %1, %2, %3}, [%4]; }"                          \
                 : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)                                      \
                 : "l"(src), "r"(int(wanted)))
    if constexpr (ONCE)
        READ(".L1::no_allocate.L2::256B");
    else
        READ("");
    return x;
}

// Closes a group of this thread's copies.
__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the last PENDING.
template <int PENDING> __device__ inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
#endif
}

// A warp reads four 8 x 8 blocks of 16-bit values. Lane i names row i % 8 of block i / 8.
template <bool TRANSPOSED> __device__ inline void load_fragments(u32 (&x)[4], const void* row) {
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(shared_address(row)));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"(shared_address(row)));
}

// x - y, for two pairs of 16-bit values.
__device__ inline u32 difference(float16, u32 x, u32 y) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    return x;
}
__device__ inline u32 difference(bfloat16, u32 x, u32 y) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(x) : "r"(y), "r"(0xbf80bf80));
    return x;
}

// x & mask | bits. The compiler would make two instructions of it.
__device__ inline u32 masked(u32 x, u32 mask, u32 bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
    return x;
}

// A warp adds a 16 x 16 block of a times a 16 x 8 block of b to its sums.
#define DEFINE_MMA(Type, name)                                                                     \
    __device__ inline void mma(Type, float (&sums)[4], const u32(&a)[4], u32 b0, u32 b1) {         \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                         \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                           \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                       \
    }
DEFINE_MMA(float16, "f16")
DEFINE_MMA(bfloat16, "bf16")
