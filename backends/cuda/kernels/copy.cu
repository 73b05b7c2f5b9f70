// Copies. Where dst is larger than src, the rest becomes zero.

#include "common.cuh"

// All in bytes. [first, last) is the memory that src spans, relative to its address.
struct Lines {
    const char* src;
    char* dst;
    i64 src_batch, src_ld, dst_batch, dst_ld;
    i64 src_lines, src_width, lines, width;
    i64 first, last, chunks_per_line, chunks, first_block;
};
template <int JOBS> struct LineJobs {
    Lines jobs[JOBS];
};

// Each thread writes one aligned 16-byte chunk, from aligned reads, however src and dst are
// aligned.
template <class T> __device__ inline void copy_chunk(const Lines& job) {
    u32 chunk = (blockIdx.x - u32(job.first_block)) * THREADS + threadIdx.x;
    if (chunk >= job.chunks) return;
    u32 all_lines = chunk / u32(job.chunks_per_line);
    u32 batch = all_lines / u32(job.lines), line = all_lines % u32(job.lines);
    const char* src = job.src + batch * job.src_batch + line * job.src_ld;
    char* dst = job.dst + batch * job.dst_batch + line * job.dst_ld;
    i64 start = 16 * i64(chunk - all_lines * u32(job.chunks_per_line)) - i64(u64(dst) & 15);
    i64 filled = line < job.src_lines ? job.src_width : 0;

    if (start >= 0 && start + 16 <= filled) {
        u32 skip = u64(src + start) & 15;
        const char* aligned = src + start - skip;
        const uint4* words = reinterpret_cast<const uint4*>(aligned);
        if (skip == 0) {
            *reinterpret_cast<uint4*>(dst + start) = words[0];
            return;
        }
        if (aligned >= job.src + job.first && aligned + 32 <= job.src + job.last) {
            *reinterpret_cast<uint4*>(dst + start) = shifted(words[0], words[1], skip);
            return;
        }
    }
    constexpr int COUNT = 16 / sizeof(T);
    T values[COUNT];
    for (int i = 0; i < COUNT; ++i) {
        i64 at = start + i * i64(sizeof(T));
        values[i] = at >= 0 && at < filled ? *reinterpret_cast<const T*>(src + at) : T(0);
    }
    for (int i = 0; i < COUNT; ++i) {
        i64 at = start + i * i64(sizeof(T));
        if (at >= 0 && at < job.width) *reinterpret_cast<T*>(dst + at) = values[i];
    }
}

template <class T, int JOBS>
__global__ void __launch_bounds__(THREADS) copy_lines(LineJobs<JOBS> p) {
    wait_for_earlier_kernels();
    if (JOBS > 1 && blockIdx.x >= p.jobs[JOBS - 1].first_block)
        copy_chunk<T>(p.jobs[JOBS - 1]);
    else
        copy_chunk<T>(p.jobs[0]);
}

// src is contiguous down its columns, and dst along its rows. All in elements.
template <class T> struct Transposition {
    const T* src;
    T* dst;
    i64 src_batch, src_ld, dst_batch, dst_ld;
    i64 src_rows, src_columns, rows, columns, tiles_down, tiles_across;
};

template <class T> __global__ void __launch_bounds__(THREADS) transpose(Transposition<T> p) {
    constexpr int TILE = 64, PACK = sizeof(T) < 4 ? 4 / sizeof(T) : 1;
    struct alignas(PACK * sizeof(T)) Pack {
        T values[PACK];
    };
    // The padding spreads a column of the tile over the banks.
    __shared__ Pack packs[TILE][TILE / PACK + 1];
    T(*tile)[TILE + PACK] = reinterpret_cast<T(*)[TILE + PACK]>(packs);

    u32 matrix_tile = blockIdx.x / u32(p.tiles_across);
    i64 batch = matrix_tile / u32(p.tiles_down);
    i64 top = i64(matrix_tile % u32(p.tiles_down)) * TILE;
    i64 left = i64(blockIdx.x % u32(p.tiles_across)) * TILE;
    const T* src = p.src + batch * p.src_batch + left * p.src_ld + top;
    T* dst = p.dst + batch * p.dst_batch + top * p.dst_ld + left;
    bool whole = top + TILE <= p.src_rows && left + TILE <= p.src_columns;
    wait_for_earlier_kernels();

    if (whole && u64(src) % sizeof(Pack) == 0 && p.src_ld % PACK == 0) {
#pragma unroll
        for (int done = 0; done < TILE * TILE / PACK; done += THREADS) {
            int i = done + threadIdx.x, column = i / (TILE / PACK), row = i % (TILE / PACK) * PACK;
            Pack pack = *reinterpret_cast<const Pack*>(src + column * p.src_ld + row);
            for (int j = 0; j < PACK; ++j) tile[row + j][column] = pack.values[j];
        }
    } else {
#pragma unroll 8
        for (int done = 0; done < TILE * TILE; done += THREADS) {
            int i = done + threadIdx.x, column = i / TILE, row = i % TILE;
            bool inside = top + row < p.src_rows && left + column < p.src_columns;
            tile[row][column] = inside ? src[column * p.src_ld + row] : T(0);
        }
    }
    __syncthreads();
    if (whole && u64(dst) % sizeof(Pack) == 0 && p.dst_ld % PACK == 0) {
        for (int i = threadIdx.x; i < TILE * TILE / PACK; i += THREADS) {
            int row = i / (TILE / PACK), pack = i % (TILE / PACK);
            reinterpret_cast<Pack*>(dst + row * p.dst_ld)[pack] = packs[row][pack];
        }
    } else {
        for (int i = threadIdx.x; i < TILE * TILE; i += THREADS) {
            int row = i / TILE, column = i % TILE;
            if (top + row < p.rows && left + column < p.columns) {
                dst[row * p.dst_ld + column] = tile[row][column];
            }
        }
    }
}

template <class S, class D, int AXES> struct Conversion {
    const S* src;
    D* dst;
    i64 total, conj, neg;
    i64 src_shape[AXES], shape[AXES], src_strides[AXES], dst_strides[AXES];
};

template <class T> __device__ inline T with_signs(T x, bool, bool neg) { return neg ? T(-x) : x; }
template <class T> __device__ inline Complex<T> with_signs(Complex<T> x, bool conj, bool neg) {
    return {neg ? -x.re : x.re, neg != conj ? -x.im : x.im};
}

// Any strides and any two types, one element at a time.
template <class S, class D, int AXES, class Index>
__global__ void __launch_bounds__(THREADS) convert(Conversion<S, D, AXES> p) {
    wait_for_earlier_kernels();
    Index step = Index(gridDim.x) * THREADS;
    for (Index element = Index(blockIdx.x) * THREADS + threadIdx.x; element < p.total;
         element += step) {
        Index rest = element;
        i64 from = 0, to = 0;
        bool inside = true;
#pragma unroll
        for (int axis = AXES - 1; axis >= 0; --axis) {
            i64 at = axis ? rest % Index(p.shape[axis]) : rest;
            rest /= Index(p.shape[axis]);
            inside &= at < p.src_shape[axis];
            from += at * p.src_strides[axis];
            to += at * p.dst_strides[axis];
        }
        if (inside)
            store(p.dst + to, with_signs(widen(p.src[from]), p.conj, p.neg));
        else
            p.dst[to] = D{};
    }
}
