// Makes the static library NAME known to the `nvshmem` crate, so that each world initializes it.

#include <cuda_runtime.h>
#include <stdlib.h>

#include <cstdlib>

[[noreturn]] static void gpucomm_throw(int status) { throw status; }

// NVSHMEM's inline functions end the process when they fail. Here they throw, to return an error.
#define exit(status) gpucomm_throw(status)
#include <nvshmem.h>
#include <nvshmemx.h>
#undef exit

// The world has started NVSHMEM, so this only gives the device code its state.
static int gpucomm_init() {
    // Another copy would start a job of its own.
    if (nvshmemx_init_status() < NVSHMEM_STATUS_IS_INITIALIZED) return -2;
    try {
        nvshmem_init();
        return cudaGetLastError() == cudaSuccess ? 0 : -1;
    } catch (...) {
        return -1;
    }
}

static void gpucomm_finalize() { nvshmem_finalize(); }

extern "C" void gpucomm_nvshmem_add_library_1(const char *name, int (*init)(), void (*finalize)());

__attribute__((constructor)) static void gpucomm_add_library() {
    gpucomm_nvshmem_add_library_1(NAME, gpucomm_init, gpucomm_finalize);
}
