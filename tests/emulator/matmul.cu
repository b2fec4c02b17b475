// C[M, N] = A[M, K] times the transpose of B[N, K], in tf32: 64x64x32 tiles, three stages of cp.async.
constexpr int TILE = 64, DEPTH = 32, STAGES = 3, STAGE_FLOATS = 2 * TILE * DEPTH;

__device__ unsigned swizzled(const float* tile, int row, int chunk) {
    return __cvta_generic_to_shared(tile + row * DEPTH + (chunk ^ (row & 7)) * 4);
}

__device__ void fetch(float* tile, const float* rows, int start, int K) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        int row = threadIdx.x / 8 + 16 * i, chunk = threadIdx.x % 8;
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(swizzled(tile, row, chunk)),
                     "l"(rows + row * K + start + chunk * 4), "r"(start < K ? 16 : 0));
    }
}

__device__ void load_rounded(unsigned (&fragment)[4], unsigned address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(address));
#pragma unroll
    for (unsigned& word : fragment) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
}

extern "C" __global__ void __launch_bounds__(128) k(const float* A, const float* B, float* C, int N, int K) {
    extern __shared__ float tiles[];
    int lane = threadIdx.x % 32, top = threadIdx.x / 64 * 32, left = threadIdx.x / 32 % 2 * 32;
    auto prefetch = [&](int step) {
        float* stage = tiles + step % STAGES * STAGE_FLOATS;
        fetch(stage, A + blockIdx.y * TILE * K, step * DEPTH, K);
        fetch(stage + TILE * DEPTH, B + blockIdx.x * TILE * K, step * DEPTH, K);
        asm volatile("cp.async.commit_group;");
    };
    for (int step = 0; step < STAGES - 1; ++step) prefetch(step);

    float sums[2][4][4] = {};
    for (int step = 0; step < K / DEPTH; ++step) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2));
        __syncthreads();
        prefetch(step + STAGES - 1);
        const float* stage = tiles + step % STAGES * STAGE_FLOATS;
#pragma unroll
        for (int chunk = 0; chunk < DEPTH / 4; chunk += 2) {
            unsigned a[2][4], b[2][4];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                load_rounded(a[i], swizzled(stage, top + 16 * i + lane % 16, chunk + lane / 16));
                load_rounded(b[i], swizzled(stage, TILE + left + 16 * i + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
            }
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                float* d = sums[i / 4][i % 4];
                const unsigned *x = a[i / 4], *y = b[i % 4 / 2] + i % 2 * 2;
                asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
                    "{%8, %9}, {%0, %1, %2, %3};"
                    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                    : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const float* pair = sums[i / 8][i / 2 % 4] + i % 2 * 2;
        int row = blockIdx.y * TILE + top + i / 8 * 16 + i % 2 * 8 + lane / 4;
        int column = blockIdx.x * TILE + left + i / 2 % 4 * 8 + lane % 4 * 2;
        *reinterpret_cast<float2*>(C + row * N + column) = {pair[0], pair[1]};
    }
}
