// Stands in for shared.cuh on the host.

inline char* shared_memory() { return host::shared; }
inline u32 shared_address(const void* place) {
    return static_cast<const char*>(place) - host::shared | (blockIdx.x - host::first_block) << 24;
}
