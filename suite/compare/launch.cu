// The C side of `compare launch`: loops that launch a kernel through the driver and through the runtime.

#include <cuda.h>
#include <cuda_runtime.h>

// As large as the `ncclDevComm` of NCCL 2.32.
struct Communicator {
    size_t words[31];
};

// The twins of idle.cu's kernels.
static __global__ void with_buffer(float *, size_t) {}
static __global__ void with_window(Communicator, void *, size_t) {}

struct Loop {
    CUfunction kernel;
    CUstream stream;
    void **arguments;
    size_t argument_count, calls;
    bool is_cooperative;
};

extern "C" int through_driver(const Loop *it) {
    CUlaunchAttribute cooperative = {CU_LAUNCH_ATTRIBUTE_COOPERATIVE};
    cooperative.value.cooperative = 1;
    const CUlaunchConfig config = {1, 1, 1, 32, 1, 1, 0, it->stream, &cooperative, it->is_cooperative};
    for (size_t call = 0; call < it->calls; call++)
        if (int status = cuLaunchKernelEx(&config, it->kernel, it->arguments, nullptr)) return status;
    return 0;
}

extern "C" int through_runtime(const Loop *it) {
    cudaLaunchAttribute cooperative = {cudaLaunchAttributeCooperative};
    cooperative.val.cooperative = 1;
    const cudaLaunchConfig_t config = {1, 32, 0, it->stream, &cooperative, it->is_cooperative};
    const void *kernel = it->argument_count == 2 ? (void *)with_buffer : (void *)with_window;
    for (size_t call = 0; call < it->calls; call++)
        if (int status = cudaLaunchKernelExC(&config, kernel, it->arguments)) return status;
    return 0;
}
