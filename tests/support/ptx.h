// Stands in for ptx.cuh on the host, after the PTX ISA's words on cp.async, ldmatrix and mma.

// A copy lands as late as it may, so that a missing wait shows.
namespace host {
struct Copy {
    char* dst;
    const char* src;
    int size, valid, group;
};
static struct {
    Copy copies[1024];
    int count, groups;
} pending[MOST_THREADS];
} // namespace host

template <int SIZE, bool> void copy_async(char* dst, const char* src, int valid, bool wanted) {
    auto& mine = host::pending[threadIdx.x];
    if (!wanted) return;
    assert(u64(dst) % SIZE == 0 && u64(src) % SIZE == 0 && mine.count < 1024);
    memset(dst, -1, SIZE);
    mine.copies[mine.count++] = {dst, src, SIZE, valid, mine.groups};
}
inline void commit_copies() { ++host::pending[threadIdx.x].groups; }
template <int PENDING> void wait_for_copies() {
    auto& mine = host::pending[threadIdx.x];
    int kept = 0;
    for (int i = 0; i < mine.count; ++i) {
        host::Copy copy = mine.copies[i];
        if (copy.group >= mine.groups - PENDING)
            mine.copies[kept++] = copy;
        else
            memset(copy.dst, 0, copy.size), memcpy(copy.dst, copy.src, copy.valid);
    }
    mine.count = kept;
}

template <bool ONCE> uint4 read_vector(const void* src, bool wanted) {
    assert(u64(src) % 16 == 0);
    return wanted ? *static_cast<const uint4*>(src) : uint4{};
}

template <bool TRANSPOSED> void load_fragments(u32 (&x)[4], const void* row) {
    assert(u64(row) % 16 == 0);
    const u16* const* rows = from_all_lanes(static_cast<const u16*>(row));
    int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int i = 0; i < 4; ++i, rows += 8)
        x[i] = TRANSPOSED ? rows[pair][group] | rows[pair + 1][group] << 16
                          : rows[group][pair] | rows[group][pair + 1] << 16;
}

template <class T> u32 difference(T, u32 x, u32 y) {
    T halves[2];
    for (int i = 0; i < 2; ++i)
        store(halves + i, widen(T{u16(x >> 16 * i)}) - widen(T{u16(y >> 16 * i)}));
    return halves[0].bits | halves[1].bits << 16;
}
inline u32 masked(u32 x, u32 mask, u32 bits) { return x & mask | bits; }

template <class T> void mma(T, float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    struct Fragments {
        float a[4][2], b[2][2];
    } mine;
    for (int half = 0; half < 2; ++half) {
        auto value = [&](u32 pair) { return widen(T{u16(pair >> 16 * half)}); };
        for (int i = 0; i < 4; ++i) mine.a[i][half] = value(a[i]);
        mine.b[0][half] = value(b0), mine.b[1][half] = value(b1);
    }
    const Fragments* lanes = from_all_lanes(mine);
    for (int e = 0; e < 4; ++e) {
        int group = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + e % 2;
        for (int k = 0; k < 16; ++k)
            sums[e] += lanes[group * 4 + k % 8 / 2].a[e / 2 + k / 8 * 2][k % 2] *
                       lanes[column * 4 + k % 8 / 2].b[k / 8][k % 2];
    }
}
