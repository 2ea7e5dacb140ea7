/* Stands in for every CUDA header that the libraries' headers include, so that reading them needs
 * no toolkit. It declares only what their host functions mention. */
#ifndef GPUCOMM_CUDA_H
#define GPUCOMM_CUDA_H

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#define CUDA_VERSION 12000
#define CUDART_VERSION 12000
/* Without this, NCCL 2.23 and older leave out ncclBfloat16. */
#define __CUDA_BF16_TYPES_EXIST__

#define __host__
/* bindgen skips hidden functions, which leaves out those that only kernels can call. */
#define __device__ __attribute__((visibility("hidden")))
#define __global__ __device__
#define __constant__
#define __forceinline__ inline
/* Only device functions use these. NVSHMEM 2.6 has PTX that is no valid assembly for the host. */
#define double2 double
#ifdef __cplusplus
#define asm
#define volatile(...)
#endif

typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
typedef struct CUmod_st *CUmodule;
typedef struct CUlib_st *CUlibrary;

typedef struct { unsigned int x, y, z; } dim3;
typedef struct { unsigned short x; } __half;
typedef struct { unsigned short x; } __nv_bfloat16;
typedef __half half;

typedef struct {
    dim3 gridDim;
    dim3 blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    void *attrs;
    unsigned int numAttrs;
} cudaLaunchConfig_t;

#endif
