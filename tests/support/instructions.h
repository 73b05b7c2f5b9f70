// Stands in for Hopper's instructions.cuh on the host, after the PTX ISA's words on mbarrier,
// tensor copies and wgmma. Copies land and products are made as late as they may, so that a missing
// wait shows.

struct alignas(64) TensorMap {
    MockTensorMap fields;
    char rest[128 - sizeof(MockTensorMap)];
};

namespace host {
struct BoxLoad {
    char* dst;
    MockTensorMap map;
    const void* barrier;
    i64 start[3];
};
static BoxLoad loads[4096];
static int load_count;
static struct {
    void* dst;
    const void* src;
    u32 bytes;
} stores[MOST_THREADS];

// The same place in that block of the cluster, which must still be running.
template <class T> static T* twin(T* place, int block) {
    assert(std::count(states + block * block_size, states + (block + 1) * block_size, FINISHED) <
           block_size);
    return reinterpret_cast<T*>(shared_of[block] + ((char*)place - shared));
}

static u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

static int land(const BoxLoad& load) {
    const MockTensorMap& map = load.map;
    u32 address = load.dst - shared;
    for (i64 line = load.start[1]; line < load.start[1] + map.box[1]; ++line)
        for (i64 at = load.start[0]; at < load.start[0] + map.box[0]; ++at, address += map.size) {
            char* dst = shared + (map.swizzles ? swizzled(address) : address);
            i64 offset = at * map.size + line * map.strides[0] + load.start[2] * map.strides[1];
            if (at < map.extents[0] && line >= 0 && line < map.extents[1] &&
                load.start[2] < map.extents[2])
                memcpy(dst, map.data + offset, map.size);
            else
                memset(dst, 0, map.size);
        }
    return map.box[0] * map.box[1] * map.size;
}

struct Product {
    void (*make)(u32* sums, u64 a, u64 b);
    u32* sums;
    u64 a, b;
    int group;
};
static struct {
    Product products[32];
    int count, groups;
} queued[MOST_THREADS];

template <class T, bool TURNED> static auto element(u64 descriptor, int row, int k) {
    u32 start = (descriptor & 0x3fff) << 4, onward = (descriptor >> 16 & 0x3fff) << 4;
    u32 eight_lines = (descriptor >> 32 & 0x3fff) << 4;
    int line = TURNED ? k : row, along = TURNED ? row % 64 : k;
    start +=
        line / 8 * eight_lines + line % 8 * 128 + along * sizeof(T) + TURNED * row / 64 * onward;
    T value = *reinterpret_cast<const T*>(shared + swizzled(start));
    if constexpr (std::is_integral_v<T>) {
        return int(value);
    } else {
        static float values[1 << 16];
        return values[value.bits] ? values[value.bits] : values[value.bits] = widen(value);
    }
}

template <class T, int COUNT, bool TURNED_A, bool TURNED_B> void make(u32* sums, u64 a, u64 b) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    for (int i = 0; i < COUNT; ++i) {
        int row = warp * 16 + i / 2 % 2 * 8 + lane / 4, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
        auto& sum = reinterpret_cast<decltype(element<T, false>(0, 0, 0))&>(sums[i]);
        for (int k = 0; k < 32 / int(sizeof(T)); ++k)
            sum += element<T, TURNED_A>(a, row, k) * element<T, TURNED_B>(b, column, k);
    }
}
} // namespace host

struct Barrier {
    u8 parity, arrivals, missing;
    int bytes;

    void init(int count) { *this = {0, u8(count), u8(count), 0}; }
    void end_phase_if_complete() {
        ++host::progress;
        if (!missing && !bytes) parity ^= 1, missing = arrivals;
    }
    void arrive() { arrive_expecting(0); }
    void arrive_in(int block) { host::twin(this, block)->arrive(); }
    void arrive_expecting(int more) {
        assert(missing);
        bytes += more, --missing, end_phase_if_complete();
    }
    void wait(u32 wanted) {
        host::wait_until([&] {
            for (int i = 0; parity == wanted && i < host::load_count;)
                if (host::loads[i].barrier == this) {
                    bytes -= host::land(host::loads[i]), end_phase_if_complete();
                    host::loads[i] = host::loads[--host::load_count];
                } else {
                    ++i;
                }
            return parity != wanted;
        });
    }
};

template <int BLOCKS>
void load_box(char* dst, const TensorMap& tensor, Barrier& barrier, int element, int line,
              int matrix) {
    const MockTensorMap& map = tensor.fields;
    assert(shared_address(dst) % (map.swizzles ? 1024 : 128) == 0 && element * map.size % 16 == 0);
    assert(min(element, matrix) >= 0 && host::load_count < 4096);
    for (int i = 0; i < BLOCKS; ++i) {
        int block = BLOCKS > 1 ? i : blockIdx.x - host::first_block;
        memset(host::twin(dst, block), -1, map.box[0] * map.box[1] * map.size);
        host::loads[host::load_count++] = {
            host::twin(dst, block), map, host::twin(&barrier, block), {element, line, matrix}};
    }
}

inline void store_run(void* dst, const void* src, u32 bytes) {
    assert((u64(dst) | shared_address(src) | bytes) % 16 == 0 && !host::stores[host::thread].bytes);
    host::stores[host::thread] = {dst, src, bytes};
}
inline void wait_for_stores() {
    auto& mine = host::stores[host::thread];
    if (mine.bytes) memcpy(mine.dst, mine.src, mine.bytes);
    mine.bytes = 0;
}

inline void publish_shared_writes() {}
inline void sync_cluster() { __syncthreads(); }
inline void sync_warpgroup() { host::meet<128>(); }
template <int> void release_registers() {}
template <int> void claim_registers() {}
inline void prefetch_sector(const void*) {}
inline void pin(u32&) {}

inline void open_group() {}
inline void commit_group() { ++host::queued[host::thread].groups; }
template <int PENDING> void wait_for_groups() {
    auto& mine = host::queued[host::thread];
    int kept = 0;
    for (int i = 0; i < mine.count; ++i) {
        host::Product product = mine.products[i];
        if (product.group >= mine.groups - PENDING)
            mine.products[kept++] = product;
        else
            product.make(product.sums, product.a, product.b);
    }
    mine.count = kept;
    host::meet<host::WARP>();
}

template <bool TURNED_A, bool TURNED_B, class T, int COUNT>
void wgmma(T, u32 (&sums)[COUNT], u64 a, u64 b) {
    auto& mine = host::queued[host::thread];
    assert(a >> 62 == 1 && b >> 62 == 1 && mine.count < 32);
    mine.products[mine.count++] = {host::make<T, COUNT, TURNED_A, TURNED_B>, sums, a, b,
                                   mine.groups};
}
