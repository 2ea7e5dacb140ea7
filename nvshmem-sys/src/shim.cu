// NVSHMEM's headers initialize the library through inline functions that call into its device
// archive. This file gives those functions names that Rust can link to.

#include <cuda_runtime.h>
#include <stdlib.h>

#include <cstdlib>

[[noreturn]] static void gpucomm_throw(int status) { throw status; }

// The inline functions end the process when they fail. Here they throw, to return an error.
#define exit(status) gpucomm_throw(status)
// The device headers of 2.9 to 2.11 have errors in unused templates, which newer compilers reject.
#if __has_include(<nvshmem_api.h>)
#include <nvshmem_api.h>
#include <nvshmemx_api.h>
#elif __has_include(<common/nvshmem_version.h>)
#include <host/nvshmem_api.h>
#include <host/nvshmemx_api.h>
#else
#include <nvshmem.h>
#include <nvshmemx.h>
#endif
#undef exit

// `attr` has the layout of release 3. Release 2 has another, and needs only the communicator.
extern "C" int gpucomm_nvshmem_init(unsigned int flags, void *attr, void *mpi_comm) {
    try {
        if (flags == 0) {
            nvshmem_init();
            return 0;
        }
#if NVSHMEM_VENDOR_MAJOR_VERSION == 2
        if (flags == NVSHMEMX_INIT_WITH_MPI_COMM) {
            nvshmemx_init_attr_t own = {};
            own.mpi_comm = mpi_comm;
            return nvshmemx_init_attr(flags, &own);
        }
#else
        (void)mpi_comm;
#endif
        return nvshmemx_init_attr(flags, static_cast<nvshmemx_init_attr_t *>(attr));
    } catch (...) {
        return -1;
    }
}

extern "C" int gpucomm_nvshmem_init_status() { return nvshmemx_init_status(); }

extern "C" void gpucomm_nvshmem_finalize() { nvshmem_finalize(); }
