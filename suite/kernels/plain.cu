// Kernels that call no library. Each shows that one kind of launch has taken effect.

namespace plain {

template <unsigned VALUE>
__global__ void fill(unsigned *out) {
    out[blockIdx.x] = VALUE;
}
template __global__ void fill<1>(unsigned *);
template __global__ void fill<2>(unsigned *);

}  // namespace plain

struct Scaling {
    const unsigned *src;
    unsigned *dst;
    unsigned char factor;
};

static __global__ void scale(Scaling it) { it.dst[threadIdx.x] = it.src[threadIdx.x] * it.factor; }

// Keeps the static kernel in the module.
void *const SCALE = reinterpret_cast<void *>(scale);
void *address_of_scale() { return SCALE; }

// Each block waits for all the others.
__global__ void meet(unsigned *arrived) {
    if (threadIdx.x != 0) return;
    atomicAdd(arrived, 1);
    while (atomicAdd(arrived, 0) < gridDim.x) {}
}

__global__ void reverse_in_shared(unsigned *values, unsigned len) {
    extern __shared__ unsigned copy[];
    for (unsigned at = threadIdx.x; at < len; at += blockDim.x) copy[at] = values[at];
    __syncthreads();
    for (unsigned at = threadIdx.x; at < len; at += blockDim.x) values[at] = copy[len - 1 - at];
}

__global__ void place_in_cluster(unsigned *out) {
#if __CUDA_ARCH__ >= 900
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(out[blockIdx.x]));
#endif
}

// Lets the next kernel start, and waits about a second for it. `flags[1]` tells whether it came.
__global__ void lead(volatile unsigned *flags) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    for (int turn = 0; turn < 10000 && !flags[0]; turn++) __nanosleep(100000);
#endif
    flags[1] = flags[0];
}

__global__ void follow(volatile unsigned *flags) {
    flags[0] = 1;
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;");
#endif
}
