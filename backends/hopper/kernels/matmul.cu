// out = activation(alpha * a_scale * b_scale * a @ b + beta * out + bias), on Hopper's tensor
// cores.
//
// A block stays on its multiprocessor and takes tile after tile. Its warpgroups have roles: two
// multiply and store, one loads, and a fourth straightens the lines of skewed operands.

#include "epilogue.cuh"
#include "mainloop.cuh"
#include "schedulers.cuh"

template <class T> constexpr bool IS_INTEGER = false;
template <> constexpr bool IS_INTEGER<int8> = true;

template <class Out> struct Matmul {
    // Its count is the batch and its rows are m, even if there are no groups.
    Ends ends;
    i64 k, lda, ldb;
    // 0 for an operand that the batch shares, else 1.
    i64 a_advances, b_advances;
    i64 stage_bytes;
    Out out;
};

template <class Loop, template <int, int> class Scheduler, class Out>
__global__ void __launch_bounds__((3 + Loop::SKEWED) * WARPGROUP, 1)
    matmul(const __grid_constant__ Matmul<Out> p,
           const __grid_constant__ typename Loop::Maps maps) {
    typedef typename Loop::S S;
    constexpr int HEIGHT = S::DOWN * S::M, WIDTH = S::N / (1 + Out::GATED);
    typedef Scheduler<HEIGHT, S::ACROSS * WIDTH> Tiles;
    Loop& ring = *reinterpret_cast<Loop*>(shared_memory());
    ring.init();
    wait_for_earlier_kernels();

    // The shuffle tells the compiler that a warp's lanes agree.
    int warp = __shfl_sync(ALL_LANES, int(threadIdx.x / WARP), 0), group = warp / Loop::WARPS;
    int steps = pieces(p.k, Loop::A::DEPTH);
    typename Loop::Position at;
    TileIndex tile = {};
    auto tiles_from = [&](int first, int step) {
        int rows = pieces(p.ends.rows, HEIGHT * Out::SPACING) * HEIGHT * Out::SPACING;
        return Tiles(p.ends, rows, p.out.columns + Out::MOST_MOVED,
                     (blockIdx.x + first * gridDim.x) / S::BLOCKS, step * gridDim.x / S::BLOCKS);
    };
    // Of this block's tile, from that row of it on.
    auto corner_from = [&](int row) {
        row += tile.down / Out::SPACING * HEIGHT + blockIdx.x % S::DOWN * S::M;
        int column = (tile.across * S::ACROSS + blockIdx.x % S::ACROSS) * WIDTH;
        row = row * Out::SPACING + tile.down % Out::SPACING;
        if (Tiles::GROUPED) return Corner{tile.matrix, tile.first + row, column, tile.end};
        return p.out.moved_left({tile.matrix, row, column, int(p.ends.rows)});
    };

    if (group == 2) {
        release_registers<40>();
        int loader = warp % Loop::WARPS;
        bool loads = threadIdx.x % WARP == 0;
        if (loader >= Loop::LOADERS || !(loads || Tiles::GROUPED)) return;
        for (Tiles tiles = tiles_from(0, 1); tiles.next(tile);) {
            Corner corner = corner_from(0);
            Place a = {corner.matrix * int(p.a_advances), corner.row};
            Place b = {corner.matrix * int(p.b_advances), corner.column, 0, int(p.out.columns)};
            if (loads) ring.load(at, maps, a, b, steps, p.stage_bytes, loader);
            if (Tiles::GROUPED) __syncwarp();
        }
        if (S::BLOCKS > 1 && loader == 0 && loads) ring.drain(at);
    } else if (Loop::SKEWED && group == 3) {
        release_registers<72>();
        for (Tiles tiles = tiles_from(0, 1); tiles.next(tile);)
            ring.straighten(at, p.lda, p.ldb, steps);
    } else {
        claim_registers<Loop::SKEWED ? 200 : 232>();
        char* patch = shared_memory() + pieces(sizeof ring, 16) * 16 + warp * Out::Rows::BYTES;
        int top = (S::TAKES_TURNS ? 0 : group * S::ROWS_EACH) + warp % Loop::WARPS * 16;
        Tiles tiles = S::TAKES_TURNS ? tiles_from(group, 2) : tiles_from(0, 1);
        for (int round = 0; tiles.next(tile); ++round) {
            typename S::Sums sums = {};
            Corner corner = corner_from(top);
            ring.multiply(at, sums, p.out.template block_scales<S>(corner, steps), steps, group,
                          round);
            if (corner.row >= corner.end) continue;
            p.out.template finish<S, IS_INTEGER<typename Loop::A::T>>(sums, corner);
            p.out.template write<S>(sums, corner, patch);
            if constexpr (Tiles::MIRRORS) p.out.template write_mirrored<S>(sums, corner, patch);
        }
        if (Tiles::GROUPED)
            p.ends.zero_the_rest(p.out.data, p.out.ld, p.out.columns, 2 * WARPGROUP);
    }
}
