// The main loop: a ring of stages in shared memory, which loads fill and the tensor cores empty.
#pragma once

#include "operands.cuh"

// Two warpgroups multiply. They share each tile's rows, or take turns with whole tiles, so that one
// multiplies while the other stores. The two blocks of a cluster take neighbouring tiles, down or
// across, and L2 sends what they have in common only once.
template <int TILE_M, int TILE_N, bool TURNS, int CLUSTER_M, int CLUSTER_N, int STAGE_COUNT>
struct Tile {
    static constexpr int M = TILE_M, N = TILE_N, STAGES = STAGE_COUNT;
    static constexpr int DOWN = CLUSTER_M, ACROSS = CLUSTER_N, BLOCKS = DOWN * ACROSS;
    static_assert(BLOCKS <= 2);
    static constexpr bool TAKES_TURNS = TURNS;
    static constexpr int ROWS_EACH = TAKES_TURNS ? M : M / 2, BANDS = ROWS_EACH / SLAB;
    // In each band of 64 rows a warp has 16. A lane has rows lane / 4 and 8 more, and of each 8
    // columns the two from lane % 4 * 2 on.
    typedef u32 Sums[BANDS][N / 2];
};

// One role's way round the ring.
template <int STAGES> struct Cursor {
    u32 stage = 0, parity = 0;

    __device__ void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    __device__ void skip(u32 steps) {
        parity ^= (stage + steps) / STAGES & 1;
        stage = (stage + steps) % STAGES;
    }
};

// This is the start of shared memory, which the swizzle needs to be a multiple of 1024.
template <class Shape, class OperandA, class OperandB> struct Ring {
    typedef Shape S;
    typedef OperandA A;
    typedef OperandB B;
    typedef Cursor<S::STAGES> Position;
    static constexpr bool SKEWED = A::SKEWED || B::SKEWED;
    // The warps whose first lanes load. One could not start a skewed tile's many loads in time.
    static constexpr int LOADERS = SKEWED ? 4 : 1, WARPS = WARPGROUP / WARP;
    struct Maps {
        TensorMap a[A::MAPS], b[B::MAPS];
    };

    struct {
        char a[A::BYTES], b[B::BYTES];
    } stages[S::STAGES];
    Barrier loaded[S::STAGES], straight[S::STAGES], empty[S::STAGES], turns[2];

    __device__ void init() {
        int stage = threadIdx.x;
        if (stage < 2) turns[stage].init(WARPS);
        if (stage < S::STAGES) {
            loaded[stage].init(1);
            straight[stage].init(WARPS);
            empty[stage].init(S::BLOCKS * (S::TAKES_TURNS ? WARPS : 2 * WARPS));
        }
        publish_shared_writes();
        __syncthreads();
        if (S::BLOCKS > 1) sync_cluster();
    }

    static __device__ void arrive_as_warp(Barrier& barrier) {
        if (threadIdx.x % WARP == 0) barrier.arrive();
    }
    // Either block of a cluster loads into both, so it must hear from both.
    __device__ void release(int stage) {
        if (S::BLOCKS == 1)
            arrive_as_warp(empty[stage]);
        else if (threadIdx.x % WARP < S::BLOCKS)
            empty[stage].arrive_in(threadIdx.x % WARP);
    }

    // `bytes` is what the loads of one step bring in all.
    __device__ void load(Position& at, const Maps& maps, Place a, Place b, int steps, int bytes,
                         int loader) {
#pragma unroll 1
        for (int step = 0; step < steps; ++step, at.advance()) {
            Barrier& barrier = loaded[at.stage];
            a.k = b.k = step * A::DEPTH;
            empty[at.stage].wait(at.parity ^ 1);
            if (loader == 0) barrier.arrive_expecting(bytes);
            A::template load<LOADERS, S::ACROSS>(stages[at.stage].a, maps.a, barrier, a, loader);
            B::template load<LOADERS, S::DOWN>(stages[at.stage].b, maps.b, barrier, b, loader);
        }
    }

    // A block must stay while the other may still arrive at its barriers.
    __device__ void drain(Position at) {
        for (int i = 0; i < S::STAGES; ++i, at.advance()) empty[at.stage].wait(at.parity ^ 1);
    }

    __device__ void straighten(Position& at, int lda, int ldb, int steps) {
#pragma unroll 1
        for (int step = 0; step < steps; ++step, at.advance()) {
            loaded[at.stage].wait(at.parity);
            A::straighten(stages[at.stage].a, lda);
            B::straighten(stages[at.stage].b, ldb);
            publish_shared_writes();
            __syncwarp();
            arrive_as_warp(straight[at.stage]);
        }
    }

    // Each sum is added up in the order of k, whatever the tile: batch invariance rests on that.
    // `round` counts the tiles that this warpgroup has had.
    template <class Scales>
    __device__ void multiply(Position& at, typename S::Sums& sums, Scales scales, int steps,
                             int group, int round) {
        typename S::Sums step_sums = {};
        typename S::Sums& target = Scales::EXIST ? step_sums : sums;
        auto pin_sums = [&] {
            UNROLLED(band, S::BANDS)
                UNROLLED(i, S::N / 2) pin(target[band][i]);
        };
        if (S::TAKES_TURNS) {
            if (group == 1 || round > 0) at.skip(steps);
            turns[group].wait((round + 1 - group) & 1);
        }
        int top = S::TAKES_TURNS ? 0 : group * S::ROWS_EACH;
        u32 previous = 0;
        pin_sums();
#pragma unroll 1
        for (int step = 0; step < steps; ++step, at.advance()) {
            if constexpr (Scales::EXIST) pin_sums();
            (SKEWED ? straight : loaded)[at.stage].wait(at.parity);
            open_group();
            UNROLLED(quarter, 4)
                UNROLLED(band, S::BANDS)
                    wgmma<A::TURNED, B::TURNED>(
                        typename A::T{}, target[band],
                        A::described(stages[at.stage].a, top + band * SLAB, quarter),
                        B::described(stages[at.stage].b, 0, quarter));
            commit_group();
            if constexpr (Scales::EXIST) scales.read_ahead(min(step + 1, steps - 1));
            wait_for_groups<!Scales::EXIST>();
            if (step > 0) release(previous);
            previous = at.stage;
            if constexpr (Scales::EXIST) pin_sums(), scales.add(sums, step_sums);
        }
        if (S::TAKES_TURNS) arrive_as_warp(turns[1 - group]);
        wait_for_groups<0>();
        release(previous);
        pin_sums();
    }
};
