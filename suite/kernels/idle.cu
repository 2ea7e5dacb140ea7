// Kernels that do nothing, to time their launches.

#include <nccl_device.h>

__global__ void with_buffer(float *, size_t) {}
__global__ void with_window(ncclDevComm, ncclWindow_t, size_t) {}
