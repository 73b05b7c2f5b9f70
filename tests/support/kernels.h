// Enough of CUDA C++ to run our kernels on the host, one block or cluster after another.
#include <algorithm>
#include <assert.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "floats.h"
#include "tensor_map.h"

#define __device__
#define __global__
#define __grid_constant__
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
inline float __fmul_rn(float x, float y) { return x * y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline float __fdividef(float x, float y) { return x / y; }
#define __expf expf
// The PTX instructions that kernels.py finds in `asm` statements.
inline float cvt_f32_f16(uint16_t bits) { return small_float(bits, 5, 10); }
inline uint16_t cvt_rn_f16_f32(float x) { return small_bits(x, 5, 10); }

namespace host {
constexpr int MOST_THREADS = 1024, WARP = 32;
static ucontext_t scheduler, fibers[MOST_THREADS];
static char stacks[MOST_THREADS][1 << 16];
static bool has_barriers;
static enum { RUNNING, AT_WARP_BARRIER, AT_BARRIER, FINISHED } states[MOST_THREADS];
static jmp_buf restart;
static void (*body)();
static void** arguments;
static char *shared, *shared_of[2];
// `thread` counts through the whole cluster.
static unsigned thread, block_size, first_block;
// Counts whatever may end a wait.
static unsigned progress;

static void enter(unsigned number) {
    thread = number, threadIdx.x = number % block_size;
    blockIdx.x = first_block + number / block_size, shared = shared_of[number / block_size];
}

static void wait_as(decltype(RUNNING) state) {
    if (!has_barriers) longjmp(restart, 1);
    states[thread] = state;
    swapcontext(fibers + thread, &scheduler);
}

template <class Condition> void wait_until(Condition holds) {
    while (!holds()) wait_as(AT_BARRIER);
    ++progress;
}

// A barrier for each COUNT neighbouring threads.
template <int COUNT> void meet() {
    static unsigned arrivals[MOST_THREADS / COUNT];
    unsigned &count = arrivals[thread / COUNT], all = count++ / COUNT * COUNT + COUNT;
    ++progress;
    wait_until([&] { return count >= all; });
}

// Each warp runs as far as it can before the next starts, so that a missing barrier shows.
static bool run_warp(unsigned first) {
    do {
        for (unsigned i = first; i < first + WARP; ++i)
            if (states[i] != FINISHED) enter(i), swapcontext(&scheduler, fibers + i);
    } while (states[first] == AT_WARP_BARRIER);
    return std::count(states + first, states + first + WARP, FINISHED) < WARP;
}

// Threads run one after another until a barrier shows that they must take turns.
static void run_cluster(unsigned threads) {
    if (!has_barriers && !setjmp(restart)) {
        for (unsigned i = 0; i < threads; ++i) enter(i), body();
        return;
    }
    has_barriers = true;
    for (unsigned i = 0; i < threads; ++i) {
        if (!fibers[i].uc_link) getcontext(fibers + i);
        fibers[i].uc_stack = {stacks[i], 0, sizeof stacks[i]}, fibers[i].uc_link = &scheduler,
        states[i] = RUNNING;
        makecontext(fibers + i, [] { body(), states[thread] = FINISHED, ++progress; }, 0);
    }
    for (bool busy = true; busy;) {
        unsigned before = progress;
        busy = false;
        for (unsigned first = 0; first < threads; first += WARP) busy |= run_warp(first);
        assert(progress != before && "every thread waits");
    }
}

template <class P> P argument(int index) {
    P value;
    memcpy((void*)&value, arguments[index], sizeof value);
    return value;
}
template <class P> void call(void (*kernel)(P)) { kernel(argument<P>(0)); }
template <class P, class Q> void call(void (*kernel)(P, Q)) {
    kernel(argument<P>(0), argument<Q>(1));
}

// Shared memory starts out as NaN in every type, and is followed by a guard band.
template <auto KERNEL>
void run(unsigned blocks, unsigned threads, unsigned bytes, unsigned cluster, void** given) {
    constexpr int GUARD = 4096;
    arguments = given, gridDim.x = blocks, block_size = threads;
    for (char*& each : shared_of) each = static_cast<char*>(malloc(bytes + GUARD));
    has_barriers |= bytes > 0;
    body = [] { call(KERNEL); };
    for (first_block = 0; first_block < blocks; first_block += cluster) {
        for (unsigned i = 0; i < cluster; ++i) memset(shared_of[i], -1, bytes + GUARD);
        run_cluster(cluster * threads);
        for (unsigned i = 0; i < cluster; ++i)
            assert(std::count(shared_of[i] + bytes, shared_of[i] + bytes + GUARD, -1) == GUARD);
    }
    for (char* each : shared_of) free(each);
}
} // namespace host

inline void __syncthreads() { ++host::progress, host::wait_as(host::AT_BARRIER); }
inline void __syncwarp() { host::meet<host::WARP>(); }

// What each lane of this warp has passed. It lasts until the next call but one.
template <class T> const T* from_all_lanes(T x) {
    static T values[2][host::MOST_THREADS];
    static bool turns[host::MOST_THREADS];
    if (!host::has_barriers) longjmp(host::restart, 1);
    T* turn = values[turns[host::thread] ^= 1];
    turn[host::thread] = x;
    host::wait_as(host::AT_WARP_BARRIER);
    return turn + host::thread / host::WARP * host::WARP;
}
inline int __shfl_sync(unsigned, int x, int lane) { return from_all_lanes(x)[lane]; }
inline unsigned __ballot_sync(unsigned, int holds) {
    const int* all = from_all_lanes(holds);
    unsigned lanes = 0;
    for (int lane = 0; lane < host::WARP; ++lane) lanes |= unsigned(all[lane] != 0) << lane;
    return lanes;
}
inline int __shfl_xor_sync(unsigned, int x, int lanes) {
    return from_all_lanes(x)[(threadIdx.x ^ lanes) % host::WARP];
}
