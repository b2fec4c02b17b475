// Hopper's instructions, one to a function. Shared memory is addressed in words of `s`.
extern __shared__ __align__(1024) unsigned s[];
struct alignas(64) Map { char bytes[128]; };
#define ASM(...) asm volatile(__VA_ARGS__ : "memory")
__device__ unsigned at(int word) { return __cvta_generic_to_shared(s + word); }

__device__ void sync(int id, int threads) { ASM("bar.sync %0, %1;" :: "r"(id), "r"(threads)); }
__device__ void pass(int id, int threads) { ASM("bar.arrive %0, %1;" :: "r"(id), "r"(threads)); }
template <int count> __device__ void shrink() { ASM("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(count)); }
template <int count> __device__ void grow() { ASM("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(count)); }
__device__ void wait_for_grid() { ASM("griddepcontrol.wait;" ::); }

// The mbarriers are numbered, and lie from word 4096 on.
__device__ unsigned mbarrier(int number) { return at(4096 + 2 * number); }
__device__ void init(int number, int count) {
    ASM("mbarrier.init.shared.b64 [%0], %1;" :: "r"(mbarrier(number)), "r"(count));
}
__device__ void arrive(int number) { ASM("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(mbarrier(number))); }
__device__ void expect(int number, int bytes) {
    ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(mbarrier(number)), "r"(bytes));
}
__device__ bool try_wait(int number, int parity) {
    int done;
    ASM("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(done) : "r"(mbarrier(number)), "r"(parity));
    return done;
}
__device__ void wait(int number, int parity) { while (!try_wait(number, parity)); }

__device__ void publish_mbarriers() { ASM("fence.mbarrier_init.release.cluster;" ::); }
__device__ void sync_cluster() { ASM("barrier.cluster.arrive; barrier.cluster.wait;" ::); }
__device__ void meet_cluster() {
    ASM("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::);
}
__device__ unsigned in_block(unsigned address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}
__device__ void arrive(int number, int rank) {
    ASM("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(in_block(mbarrier(number), rank)));
}

#define LOAD "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
__device__ void copy(int word, const Map& map, int x, int y, int number = 0) {
    ASM(LOAD " [%0], [%1, {%2, %3}], [%4];"
        :: "r"(at(word)), "l"(&map), "r"(x), "r"(y), "r"(mbarrier(number)));
}
__device__ void multicast(int word, const Map& map, int x, int y, int number, short blocks) {
    ASM(LOAD ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
        :: "r"(at(word)), "l"(&map), "r"(x), "r"(y), "r"(mbarrier(number)), "h"(blocks));
}
__device__ void store(const Map& map, int x, int y, int word) {
    ASM("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
        :: "l"(&map), "r"(x), "r"(y), "r"(at(word)));
}
__device__ void commit_stores() { ASM("cp.async.bulk.commit_group;" ::); }
__device__ void finish_stores() { ASM("cp.async.bulk.wait_group 0;" ::); }
template <int pending> __device__ void finish_reading() {
    ASM("cp.async.bulk.wait_group.read %0;" :: "n"(pending));
}

__device__ void publish() { ASM("fence.proxy.async.shared::cta;" ::); }
__device__ void begin() { ASM("wgmma.fence.sync.aligned;" ::); }
__device__ void commit() { ASM("wgmma.commit_group.sync.aligned;" ::); }
template <int pending> __device__ void finish() { ASM("wgmma.wait_group.sync.aligned %0;" :: "n"(pending)); }
// Unswizzled: the two halves of the depth are 128 bytes apart, and each 8 rows 256.
__device__ unsigned long long describe(int word) { return (at(word) & 0x3ffff) >> 4 | 8 << 16 | 16ull << 32; }
__device__ void multiply(float* d, int left, int right) {
    ASM("wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%0, %1, %2, %3}, %4, %5, 0, 1, 1;"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(describe(left)), "l"(describe(right)));
}
