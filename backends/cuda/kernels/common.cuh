// What every kernel needs. It includes nothing, so NVRTC alone can compile it, for any GPU.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr int THREADS = 256;
constexpr int PER_THREAD = 8;

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

__device__ constexpr int pieces(int extent, int size) { return (extent + size - 1) / size; }

template <class T> struct alignas(2 * sizeof(T)) Complex {
    T re, im;
};

// The element types, by their names in dtypes.py.
typedef signed char int8;
typedef int int32;
typedef float float32;
typedef double float64;
typedef Complex<float> complex64;
typedef Complex<double> complex128;
struct float16 {
    u16 bits;
};
struct bfloat16 {
    u16 bits;
};
struct float8_e4m3fn {
    u8 bits;
};
struct float8_e5m2 {
    u8 bits;
};

// widen(x) is x in a type that has arithmetic.
template <class T> __device__ inline T widen(T x) { return x; }
__device__ inline float widen(float16 x) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
    return value;
}
__device__ inline float widen(bfloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
__device__ inline float widen(float8_e5m2 x) { return widen(float16{u16(x.bits << 8)}); }
__device__ inline float widen(float8_e4m3fn x) {
    if ((x.bits & 0x7f) == 0x7f) return __uint_as_float(0x7fc00000);
    // The same bits in float16, whose exponent bias is larger by 8.
    return 256.0f * widen(float16{u16((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)});
}

// store(place, x) rounds x to the nearest value of the place's type.
template <class T, class X> __device__ inline void store(T* place, X x) { *place = T(x); }
template <class X> __device__ inline void store(float16* place, X x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(float(x)));
    place->bits = bits;
}
template <class X> __device__ inline void store(bfloat16* place, X x) {
    float value = float(x);
#if __CUDA_ARCH__ >= 800
    u16 rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
    place->bits = rounded;
#else
    u32 bits = __float_as_uint(value);
    place->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Two neighbours, in one aligned write.
template <class T> __device__ inline void store_pair(T* place, float first, float second) {
    struct alignas(2 * sizeof(T)) Pair {
        T values[2];
    } pair;
    store(pair.values, first);
    store(pair.values + 1, second);
    *reinterpret_cast<Pair*>(place) = pair;
}

template <class T> __device__ inline Complex<T> operator+(Complex<T> x, Complex<T> y) {
    return {x.re + y.re, x.im + y.im};
}
// Which products are fused is spelled out, so that every kernel rounds it alike.
template <class T> __device__ inline Complex<T> operator*(Complex<T> x, Complex<T> y) {
    return {fma(x.re, y.re, -(x.im * y.im)), fma(x.re, y.im, x.im * y.re)};
}
template <class T> __device__ inline T conjugate(T x) { return x; }
template <class T> __device__ inline Complex<T> conjugate(Complex<T> x) { return {x.re, -x.im}; }

// The 16 bytes that start `skip` bytes into the 32 of low and high.
__device__ inline uint4 shifted(uint4 low, uint4 high, u32 skip) {
    u32 w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    UNROLLED(i, 6) w[i] = skip & 8 ? w[i + 2] : w[i];
    UNROLLED(i, 5) w[i] = skip & 4 ? w[i + 1] : w[i];
    UNROLLED(i, 4) w[i] = __funnelshift_r(w[i], w[i + 1], 8 * (skip & 3));
    return make_uint4(w[0], w[1], w[2], w[3]);
}

// Fills SIZE bytes: the first `valid`, an even number, from src, and the rest with zeros.
template <int SIZE> __device__ inline void copy_partly(char* dst, const char* src, int valid) {
#pragma unroll
    for (int at = 0; at < SIZE; at += 2)
        *reinterpret_cast<u16*>(dst + at) =
            at < valid ? *reinterpret_cast<const u16*>(src + at) : 0;
}

// From Hopper on, our kernels are launched while the one before them is still finishing, which
// hides most of the gap between two short kernels. Each must call this before it touches memory.
__device__ inline void wait_for_earlier_kernels() {
#ifdef OVERLAPPED_LAUNCH
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel be launched now. It still waits for this one's end before it touches memory.
__device__ inline void admit_next_kernel() {
#ifdef OVERLAPPED_LAUNCH
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Every `step`th element from `data` on.
template <class T> struct Run {
    T* data;
    i64 step;
    __device__ T& operator[](int index) const { return data[index * step]; }
};

// The elements of one thread: `count` columns of one row, `spacing` apart.
struct Share {
    i64 batch, row, column;
    int spacing, count;
    // How many of them lie left of `columns`.
    __device__ int before(i64 columns) const {
        i64 room = columns - column;
        return room <= 0 ? 0
                         : int(min(room + spacing - 1, i64(PER_THREAD) * spacing)) >>
                               (31 - __clz(spacing));
    }
};

// A (batch, rows, columns) region, with strides in elements. A null address means that it is
// absent.
template <class T> struct Strided {
    T* data;
    i64 batch, down, across;
    __device__ T* at(i64 b, i64 row, i64 column) const {
        return data + b * batch + row * down + column * across;
    }
    __device__ Run<T> of(Share share) const {
        return {at(share.batch, share.row, share.column), across * share.spacing};
    }
};

// Gives each block a tile of one matrix, and each thread up to PER_THREAD elements of it.
struct Tiling {
    i64 rows, columns, log_width, tiles_down, tiles_across;
    __device__ Share share() const {
        u32 strip = blockIdx.x / u32(tiles_across), across = blockIdx.x - strip * u32(tiles_across);
        u32 batch = strip / u32(tiles_down), down = strip - batch * u32(tiles_down);
        int spacing = 1 << log_width;
        Share share = {
            batch,
            i64(down) * (THREADS >> log_width) + (threadIdx.x >> log_width),
            i64(across) * PER_THREAD * spacing + (threadIdx.x & (spacing - 1)),
            spacing,
        };
        share.count = share.row < rows ? share.before(columns) : 0;
        return share;
    }
};
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < PER_THREAD; ++i) if (i < (count))
