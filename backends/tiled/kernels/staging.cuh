// Moves tiles between global and shared memory, up to 16 bytes at a time whatever their alignment.
#pragma once

#include "ptx.cuh"

__device__ constexpr int smaller(int x, int y) { return x < y ? x : y; }

// Whether start + offset < END, given that start < STEP. Mostly that is known as it compiles.
template <int STEP, int END> __device__ inline bool is_within(int start, int offset) {
    return offset + STEP <= END || start < END - offset;
}

// The part of an operand that a tile covers, as it is stored: a line is `width` adjacent elements.
template <class T> struct Window {
    T* data;
    i64 stride, ld;
    int matrices, lines, width;
    // That of the whole operand. Only an input's is set.
    T* end;

    // The elements between its own end and the operand's.
    __device__ i64 after() const {
        return end - (data + (matrices - 1) * stride + (lines - 1) * ld + width);
    }
};

// A run is what is moved as one range of bytes. Where short lines lie end to end, it is more than
// a line, so that it can be cut into whole vectors.
enum RunKind { LINE, MATRIX, TILE };

// A window's place in shared memory. Pitches are in elements. Each run starts on a multiple of
// ALIGNMENT bytes in global memory, and of 16 in shared memory.
template <class Element, int MATRICES, int LINES, int WIDTH, RunKind RUN, int LINE_PITCH,
          int MATRIX_PITCH, int ALIGNMENT, int SHARED_BYTES>
struct Box {
    typedef Element T;
    static constexpr int BYTES = SHARED_BYTES, SIZE = sizeof(T);
    static constexpr int RUNS_EACH = RUN == LINE ? LINES : 1;
    static constexpr int RUNS = RUN == TILE ? 1 : MATRICES * RUNS_EACH;
    static constexpr int RUN_BYTES = MATRICES * LINES * WIDTH / RUNS * SIZE;
    static constexpr int VECTORS = pieces(RUN_BYTES, 16);
    // No copy moves under 4 bytes. Such runs are read from the multiple of 16 before their start,
    // which is in the same allocation, and then `straighten` shifts them.
    static constexpr bool SKEWED = ALIGNMENT < 4;

    static __device__ int index(int matrix, int line, int column) {
        return matrix * MATRIX_PITCH + line * LINE_PITCH + column;
    }

    struct Run {
        char* global;
        int bytes, shared;
        bool exists;
        __device__ int skew() const { return ALIGNMENT < 16 ? int(u64(global) & 15) : 0; }
    };
    template <class U> static __device__ Run run(const Window<U>& window, int matrix, int line) {
        int length = RUN == LINE     ? window.width
                     : RUN == MATRIX ? window.lines * window.width
                                     : window.matrices * LINES * WIDTH;
        return {(char*)(window.data + matrix * window.stride + line * window.ld), length * SIZE,
                index(matrix, line, 0) * SIZE, matrix < window.matrices && line < window.lines};
    }

    // Calls job(run, piece) for PIECES pieces of each run. Neighbouring threads get neighbouring
    // pieces, and a thread's runs are evenly spaced, so that each costs one addition.
    template <int BLOCK, int PIECES, class U, class Job>
    static __device__ void share_out(const Window<U>& window, Job job) {
        constexpr int ACROSS = smaller(BLOCK, PIECES), DOWN = smaller(BLOCK / ACROSS, RUNS_EACH);
        constexpr int GROUPS = RUNS / RUNS_EACH, DEEP = smaller(BLOCK / (ACROSS * DOWN), GROUPS);
        if (DEEP * DOWN * ACROSS < BLOCK && threadIdx.x >= DEEP * DOWN * ACROSS) return;
        int piece = threadIdx.x % ACROSS, line = threadIdx.x / ACROSS % DOWN;
        int matrix = DEEP > 1 ? threadIdx.x / (ACROSS * DOWN) : 0;
        Run first = run(window, matrix, line);
        UNROLLED(g, pieces(GROUPS, DEEP))
            UNROLLED(i, pieces(RUNS_EACH, DOWN)) {
                if (!is_within<DEEP, GROUPS>(matrix, g * DEEP) ||
                    !is_within<DOWN, RUNS_EACH>(line, i * DOWN))
                    continue;
                Run each = first;
                each.global += (g * DEEP * window.stride + i * DOWN * window.ld) * SIZE;
                each.shared += index(g * DEEP, i * DOWN, 0) * SIZE;
                each.exists = (GROUPS == 1 || matrix < window.matrices - g * DEEP) &&
                              (RUNS_EACH == 1 || line < window.lines - i * DOWN);
                UNROLLED(j, pieces(PIECES, ACROSS))
                    if (is_within<ACROSS, PIECES>(piece, j * ACROSS)) job(each, piece + j * ACROSS);
            }
    }

    // Starts to read the window. Zeros follow each run, and with FILLS stand for the missing runs.
    template <int BLOCK, bool FILLS, bool READ_ONCE>
    static __device__ void fetch(char* box, const Window<const T>& window) {
        constexpr int CHUNK = SKEWED ? 16 : ALIGNMENT;
        // Short or padded runs are up to a third faster through L1. Long ones are slower, and so
        // are skewed ones, whose boxes leave L1 little room.
        constexpr bool THROUGH_L1 =
            !READ_ONCE || (RUN == LINE ? !SKEWED || RUN_BYTES < 128 : RUN_BYTES < 1024);
        constexpr int CHUNKS = pieces(RUN_BYTES, CHUNK) + SKEWED;
        auto copy = [&](Run from, int chunk, bool may_cross_end) {
            int first = chunk * CHUNK - (SKEWED ? from.skew() : 0);
            int valid = FILLS && !from.exists ? 0 : max(min(from.bytes - first, CHUNK), 0);
            char *dst = box + from.shared + chunk * CHUNK, *src = from.global + first;
            if (may_cross_end && from.exists && src + CHUNK > (const char*)window.end)
                copy_partly<CHUNK>(dst, src, valid);
            else
                copy_async<CHUNK, THROUGH_L1>(dst, src, valid, FILLS || from.exists);
        };
        // An asynchronous copy reads all of its chunk, so none may reach past the operand's end.
        if (CHUNK > SIZE && u64(window.end) % CHUNK && window.after() * SIZE < CHUNK) {
#pragma unroll 1
            for (u32 job = threadIdx.x; job < RUNS * CHUNKS; job += BLOCK)
                copy(run(window, job / CHUNKS / RUNS_EACH, job / CHUNKS % RUNS_EACH), job % CHUNKS,
                     true);
        } else {
            share_out<BLOCK, CHUNKS>(window,
                                     [&](Run from, int chunk) { copy(from, chunk, false); });
        }
    }

    // Copies what `fetch` has read to another box, with each run at its start.
    template <int BLOCK>
    static __device__ void straighten(char* box, const char* fetched,
                                      const Window<const T>& window) {
        // Neighbouring threads take different runs or odd distances, and so different banks.
        constexpr int EVEN = pieces(VECTORS, BLOCK > RUNS ? BLOCK / RUNS : 1);
        constexpr int SPAN = RUNS < 8 ? EVEN | 1 : EVEN, JOBS = RUNS * pieces(VECTORS, SPAN);
        UNROLLED(round, pieces(JOBS, BLOCK))
            if (is_within<BLOCK, JOBS>(threadIdx.x, round * BLOCK)) {
                u32 job = round * BLOCK + threadIdx.x,
                    first = SPAN < VECTORS ? job / RUNS * SPAN : 0;
                Run from = run(window, job % RUNS / RUNS_EACH, job % RUNS_EACH);
                const uint4* src = reinterpret_cast<const uint4*>(fetched + from.shared) + first;
                uint4* dst = reinterpret_cast<uint4*>(box + from.shared) + first;
                uint4 low = src[0];
                UNROLLED(i, SPAN)
                    if (VECTORS % SPAN == 0 || first + i < VECTORS) {
                        uint4 high = src[i + 1];
                        dst[i] = shifted(low, high, from.skew()), low = high;
                    }
            }
    }

    // Where a result waits for `write`: as far from a multiple of 16 bytes as in global memory.
    static __device__ T* place(char* box, const Window<T>& window, int matrix, int line,
                               int column) {
        Run to = run(window, RUN == TILE ? 0 : matrix, RUN == LINE ? line : 0);
        int before = RUN == LINE ? 0 : RUN == MATRIX ? line * window.width : index(matrix, line, 0);
        return reinterpret_cast<T*>(box + to.shared + to.skew()) + before + column;
    }
    // Whether `place` has room for the columns that lie outside the window.
    static constexpr bool HAS_ALL_COLUMNS = RUN != MATRIX;

    template <int BLOCK> static __device__ void write(const char* box, const Window<T>& window) {
        share_out<BLOCK, VECTORS>(window, [&](Run to, int vector) {
            int first = (-to.skew() & 15) + vector * 16;
            if (to.exists && first + 16 <= to.bytes)
                *reinterpret_cast<uint4*>(to.global + first) =
                    *reinterpret_cast<const uint4*>(box + to.shared + to.skew() + first);
        });
        if (ALIGNMENT == 16 && run(window, 0, 0).bytes % 16 == 0) return;
        // The elements after a run's last whole vector, and those before its first.
        share_out<BLOCK, (ALIGNMENT < 16 ? 32 : 16) / SIZE>(window, [&](Run to, int element) {
            int head = min(-to.skew() & 15, to.bytes), at = element * SIZE;
            bool is_head = at >= 16;
            at += is_head ? -16 : head + ((to.bytes - head) & ~15);
            if (to.exists && at < (is_head ? head : to.bytes))
                *reinterpret_cast<T*>(to.global + at) =
                    *reinterpret_cast<const T*>(box + to.shared + to.skew() + at);
        });
    }

  private:
    // The 16 bytes that start `skew` bytes into these 32.
    static __device__ uint4 shifted(uint4 low, uint4 high, int skew) {
        u32 x[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        UNROLLED(i, 6) x[i] = skew & 8 ? x[i + 2] : x[i];
        UNROLLED(i, 5) x[i] = skew & 4 ? x[i + 1] : x[i];
        UNROLLED(i, 4) x[i] = __funnelshift_r(x[i], x[i + 1], (skew & 2) * 8);
        return make_uint4(x[0], x[1], x[2], x[3]);
    }
};

// An input's box. Its other axis is m for a, and n for b, and both are called rows here.
template <class Layout, bool IS_ALONG_K, bool IS_CONJUGATED, bool IS_READ_ONCE>
struct Input : Layout {
    typedef typename Layout::T T;
    static constexpr bool ALONG_K = IS_ALONG_K, CONJUGATED = IS_CONJUGATED,
                          READ_ONCE = IS_READ_ONCE;

    static __device__ int offset(int row, int k) {
        return ALONG_K ? Layout::index(0, row, k) : Layout::index(0, k, row);
    }
    static __device__ const T* at(const char* box, int matrix, int row, int k) {
        return reinterpret_cast<const T*>(box) + Layout::index(matrix, 0, 0) + offset(row, k);
    }
    // Past the end of k there must be zeros. What lies in other rows reaches only sums that are
    // dropped.
    template <int BLOCK> static __device__ void fetch(char* box, const Window<const T>& window) {
        Layout::template fetch<BLOCK, !ALONG_K, READ_ONCE>(box, window);
    }
};
