// The kernels of compute="fp32_split". steps.py says what each one computes.

constexpr int RUN = 32;

struct MaxExponent {
    Strided<const float> src;
    Strided<const int> minus;
    Strided<int> dst;
    i64 batch, lines, length, runs, none;
};

// TEAM threads read one run of a line together: a warp if lines are contiguous, else one thread.
template <int TEAM> __global__ void __launch_bounds__(THREADS) max_exponent(MaxExponent p) {
    i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x, team = thread / TEAM;
    i64 line = TEAM == 1 ? team % p.lines : team / p.runs % p.lines;
    i64 run = TEAM == 1 ? team / p.lines % p.runs : team % p.runs;
    i64 b = team / (p.lines * p.runs), first = run * RUN * TEAM + thread % TEAM;
    if (b >= p.batch) return;

    int largest = p.none;
    for (int done = 0; done < RUN; done += 8) {
        u32 bits[8];
        int minus[8];
        #pragma unroll
        for (int i = 0; i < 8; ++i) {
            i64 at = first + (done + i) * TEAM;
            bits[i] = at < p.length ? __float_as_uint(*p.src.at(b, line, at)) & 0x7fffffff : 0;
            minus[i] = at < p.length && p.minus.data ? *p.minus.at(b, line, at) : 0;
        }
        #pragma unroll
        for (int i = 0; i < 8; ++i) {
            int exponent = bits[i] >> 23 ? int(bits[i] >> 23) - 126 : -117 - __clz(bits[i]);
            if (bits[i] && bits[i] < 0x7f800000) largest = max(largest, exponent - minus[i]);
        }
    }
    for (int lanes = TEAM / 2; lanes; lanes /= 2) {
        largest = max(largest, __shfl_xor_sync(0xffffffff, largest, lanes));
    }
    if (thread % TEAM == 0) atomicMax(p.dst.at(b, line, 0), largest);
}

struct Balance {
    Strided<int> a, b;
    i64 count;
};

__global__ void balance(Balance p) {
    i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
    if (at >= p.count) return;
    int shift = (p.a.data[at] - p.b.data[at]) >> 1;
    p.a.data[at] = shift;
    p.b.data[at] = -shift;
}

struct Split {
    Strided<const float> src;
    Strided<const int> lines, shifts;
    Strided<float16> high, high_again, low;
    Tiling tiling;
    i64 src_rows, src_columns, neg, top_exponent;
};

__global__ void __launch_bounds__(THREADS) split(Split p) {
    i64 b = p.tiling.batch(), row = p.tiling.row();
    if (row >= p.tiling.rows) return;
    float values[PER_THREAD];
    int exponents[PER_THREAD];
    #pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        i64 column = p.tiling.column(i);
        bool inside = row < p.src_rows && column < p.src_columns;
        values[i] = inside ? *p.src.at(b, row, column) : 0;
        exponents[i] = inside ? *p.lines.at(b, row, column) + *p.shifts.at(b, row, column) : 0;
    }
    #pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        i64 column = p.tiling.column(i);
        if (column >= p.tiling.columns) continue;
        float x = ldexpf(p.neg ? -values[i] : values[i], int(p.top_exponent) - exponents[i]);
        float16 high;
        store(&high, x);
        *p.high.at(b, row, column) = high;
        *p.high_again.at(b, row, column) = high;
        store(p.low.at(b, row, column), x - widen(high));
    }
}
