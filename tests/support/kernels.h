// Enough of CUDA C++ to run our kernels on the host, one block after another.
#include <algorithm>
#include <assert.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "floats.h"

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

static struct {
    unsigned x;
} threadIdx, blockIdx, gridDim;
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
template <class T> T min(T x, T y) { return x < y ? x : y; }
template <class T> T max(T x, T y) { return x < y ? y : x; }
inline void atomicMax(int* at, int x) { *at = max(*at, x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
    return (uint64_t(high) << 32 | low) >> by;
}
inline float __uint_as_float(unsigned bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}
inline unsigned __float_as_uint(float x) {
    unsigned bits;
    memcpy(&bits, &x, 4);
    return bits;
}
// The PTX instructions that kernels.py finds in `asm` statements.
inline float cvt_f32_f16(uint16_t bits) { return small_float(bits, 5, 10); }
inline uint16_t cvt_rn_f16_f32(float x) { return small_bits(x, 5, 10); }

namespace host {
constexpr int MOST_THREADS = 512, WARP = 32;
static ucontext_t scheduler, fibers[MOST_THREADS];
static char stacks[MOST_THREADS][1 << 16];
static bool has_barriers;
static enum { RUNNING, AT_WARP_BARRIER, AT_BARRIER, FINISHED } states[MOST_THREADS];
static jmp_buf restart;
static void (*body)();
static void* argument;
static char* shared;

static void wait_as(decltype(RUNNING) state) {
    if (!has_barriers) longjmp(restart, 1);
    states[threadIdx.x] = state;
    swapcontext(fibers + threadIdx.x, &scheduler);
}

// Each warp runs as far as it can before the next starts, so that a missing barrier shows.
static bool run_warp(unsigned first) {
    do {
        for (threadIdx.x = first; threadIdx.x < first + WARP; ++threadIdx.x)
            if (states[threadIdx.x] != FINISHED) swapcontext(&scheduler, fibers + threadIdx.x);
    } while (states[first] == AT_WARP_BARRIER);
    return std::count(states + first, states + first + WARP, FINISHED) < WARP;
}

// Threads run one after another until a barrier shows that they must take turns.
static void run_block(unsigned threads) {
    if (!has_barriers && !setjmp(restart)) {
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) body();
        return;
    }
    has_barriers = true;
    for (unsigned i = 0; i < threads; ++i) {
        if (!fibers[i].uc_link) getcontext(fibers + i);
        fibers[i].uc_stack = {stacks[i], 0, sizeof stacks[i]}, fibers[i].uc_link = &scheduler,
        states[i] = RUNNING;
        makecontext(fibers + i, [] { body(), states[threadIdx.x] = FINISHED; }, 0);
    }
    for (bool busy = true; busy;) {
        busy = false;
        for (unsigned first = 0; first < threads; first += WARP) busy |= run_warp(first);
    }
}

// Shared memory starts out as NaN in every type, and is followed by a guard band.
template <class P> P parameter_of(void (*)(P));
template <auto KERNEL> void run(unsigned blocks, unsigned threads, unsigned bytes, void* given) {
    constexpr int GUARD = 4096;
    argument = given, gridDim.x = blocks, shared = static_cast<char*>(malloc(bytes + GUARD));
    has_barriers |= bytes > 0;
    body = [] {
        decltype(parameter_of(KERNEL)) parameter = {};
        memcpy((void*)&parameter, argument, sizeof parameter);
        KERNEL(parameter);
    };
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        memset(shared, -1, bytes + GUARD);
        run_block(threads);
        assert(std::count(shared + bytes, shared + bytes + GUARD, -1) == GUARD);
    }
    free(shared);
}
} // namespace host

inline void __syncthreads() { host::wait_as(host::AT_BARRIER); }

// What each lane of this warp has passed. It lasts until the next call but one.
template <class T> const T* from_all_lanes(T x) {
    static T values[2][host::MOST_THREADS];
    static bool turns[host::MOST_THREADS];
    if (!host::has_barriers) longjmp(host::restart, 1);
    T* turn = values[turns[threadIdx.x] ^= 1];
    turn[threadIdx.x] = x;
    host::wait_as(host::AT_WARP_BARRIER);
    return turn + threadIdx.x / host::WARP * host::WARP;
}
inline int __shfl_xor_sync(unsigned, int x, int lanes) {
    return from_all_lanes(x)[(threadIdx.x ^ lanes) % host::WARP];
}
