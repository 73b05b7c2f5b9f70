// Hopper's instructions that C++ has no words for. They need the target sm_90a.
#pragma once

#include "shared.cuh"

// A CUtensorMap: where a matrix lies, and the size of the boxes that are loaded from it.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

// An mbarrier. A phase ends when all its arrivals have come, and all the bytes that it expects.
struct Barrier {
    u64 state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                     :
                     : "r"(shared_address(this)), "r"(arrivals));
    }
    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
                     :
                     : "r"(shared_address(this))
                     : "memory");
    }
    // At its twin in that block of the cluster.
    __device__ void arrive_in(int block) {
        asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
                     :
                     : "r"(shared_address(this)), "r"(block)
                     : "memory");
    }
    __device__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :
                     : "r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    // Until the phase with this parity has ended. After 2^34 cycles, some ten seconds, it traps.
    __device__ void wait(u32 parity) {
        asm volatile("{ .reg .pred p; .reg .s64 limit, now;\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
                     "mov.u64 limit, %%clock64; add.s64 limit, limit, 0x400000000;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
                     "mov.u64 now, %%clock64; setp.lt.s64 p, now, limit; @p bra again;\n"
                     "trap;\n"
                     "done: }"
                     :
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
    }
};

#define LOAD_BOX(suffix, mask)                                                                     \
    asm volatile(                                                                                  \
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" suffix       \
        " [%0], [%1, {%3, %4, %5}], [%2]" mask ";"                                                 \
        :                                                                                          \
        : "r"(shared_address(dst)), "l"(&map), "r"(shared_address(&barrier)), "r"(element),        \
          "r"(line), "r"(matrix), "h"(u16((1 << BLOCKS) - 1))                                      \
        : "memory")
// Starts to copy a box to shared memory, with zeros for what lies outside the matrix. If BLOCKS is
// 2, it goes to both blocks of the cluster, and counts at the barrier of each.
template <int BLOCKS>
__device__ inline void load_box(char* dst, const TensorMap& map, Barrier& barrier, int element,
                                int line, int matrix) {
    if constexpr (BLOCKS == 1)
        LOAD_BOX("", "");
    else
        LOAD_BOX(".multicast::cluster", ", %6");
}

// Starts to copy whole vectors from shared to global memory.
__device__ inline void store_run(void* dst, const void* src, u32 bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 :
                 : "l"(dst), "r"(shared_address(src)), "r"(bytes)
                 : "memory");
}
// Until this thread's stores have read their sources.
__device__ inline void wait_for_stores() {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Without it, these copies and `wgmma` might not see what this thread has written to shared memory.
__device__ inline void publish_shared_writes() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void prefetch_sector(const void* place) {
    asm volatile("prefetch.global.L1 [%0];" : : "l"(place));
}

// After it, each block of the cluster may use the barriers that the other has set up.
__device__ inline void sync_cluster() {
    asm volatile("fence.mbarrier_init.release.cluster;\n"
                 "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                     : "memory");
}

// A barrier for 128 threads. Only one warpgroup of a block may use it.
__device__ inline void sync_warpgroup() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

// The warpgroups of a block share out its registers anew.
template <int COUNT> __device__ inline void release_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(COUNT));
}
template <int COUNT> __device__ inline void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(COUNT));
}

// A group of `wgmma` starts and ends with these, and runs while the threads go on.
__device__ inline void open_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_group() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING> __device__ inline void wait_for_groups() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}
// Keeps the compiler from moving a use of the sum across the calls above.
__device__ inline void pin(u32& sum) { asm volatile("" : "+r"(sum)::"memory"); }

#define TEN(t)                                                                                     \
    ", %" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t       \
    "8, %" #t "9"
#define NAMES_10 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9"
#define NAMES_16 NAMES_10 ", %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_10 TEN(1) TEN(2) ", %30, %31"
#define NAMES_40 NAMES_10 TEN(1) TEN(2) TEN(3)
#define NAMES_64 NAMES_40 TEN(4) TEN(5) ", %60, %61, %62, %63"
#define NAMES_80 NAMES_40 TEN(4) TEN(5) TEN(6) TEN(7)
#define NAMES_96 NAMES_80 TEN(8) ", %90, %91, %92, %93, %94, %95"
#define NAMES_128                                                                                  \
    NAMES_80 TEN(8) TEN(9) TEN(10) TEN(11) ", %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(x) "+r"((x)[0]), "+r"((x)[1]), "+r"((x)[2]), "+r"((x)[3])
#define SUMS_8(x) SUMS_4(x), SUMS_4(x + 4)
#define SUMS_16(x) SUMS_8(x), SUMS_8(x + 8)
#define SUMS_32(x) SUMS_16(x), SUMS_16(x + 16)
#define SUMS_64(x) SUMS_32(x), SUMS_32(x + 32)
#define SUMS_80(x) SUMS_64(x), SUMS_16(x + 64)
#define SUMS_96(x) SUMS_64(x), SUMS_32(x + 64)
#define SUMS_128(x) SUMS_64(x), SUMS_64(x + 64)

// A warpgroup adds 64 rows of a times N rows of b, over 32 bytes of k, to the bits of its sums.
// Those are float32, or int32 for int8. A TURNED operand does not lie along k.
#define DEFINE_WGMMA(Type, N, COUNT, types, rest)                                                  \
    template <bool TURNED_A, bool TURNED_B>                                                        \
    __device__ inline void wgmma(Type, u32(&sums)[COUNT], u64 a, u64 b) {                          \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N types " {" NAMES_##COUNT "}, " rest    \
                     : SUMS_##COUNT(sums)                                                          \
                     : "l"(a), "l"(b), "n"(int(TURNED_A)), "n"(int(TURNED_B)));                    \
    }
#define DEFINE_WIDTH(N, COUNT, descriptors, turns)                                                 \
    DEFINE_WGMMA(float16, N, COUNT, "k16.f32.f16.f16", descriptors ", 1, 1, 1, " turns ";")        \
    DEFINE_WGMMA(bfloat16, N, COUNT, "k16.f32.bf16.bf16", descriptors ", 1, 1, 1, " turns ";")     \
    DEFINE_WGMMA(float8_e4m3fn, N, COUNT, "k32.f32.e4m3.e4m3", descriptors ", 1, 1, 1;")           \
    DEFINE_WGMMA(int8, N, COUNT, "k32.s32.s8.s8", descriptors ", 1;")
DEFINE_WIDTH(32, 16, "%16, %17", "%18, %19")
DEFINE_WIDTH(64, 32, "%32, %33", "%34, %35")
DEFINE_WIDTH(128, 64, "%64, %65", "%66, %67")
DEFINE_WIDTH(160, 80, "%80, %81", "%82, %83")
DEFINE_WIDTH(192, 96, "%96, %97", "%98, %99")
DEFINE_WIDTH(256, 128, "%128, %129", "%130, %131")
