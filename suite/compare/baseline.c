/* The C side of the comparison. As a program it starts NCCL and computes one sum. As a shared
 * library it gives `compare` plain loops to run on the same communicator, stream and buffers. */

#include <cuda_runtime.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* NVSHMEM's headers need C++. */
void nvshmemx_putmem_on_stream(void *dst, const void *src, size_t bytes, int pe, cudaStream_t stream);
void nvshmemx_barrier_all_on_stream(cudaStream_t stream);

#define CHECK(call)                                        \
    do {                                                   \
        int status = (int)(call);                          \
        if (status != 0) {                                 \
            fprintf(stderr, "%s: %d\n", #call, status);    \
            exit(1);                                       \
        }                                                  \
    } while (0)

struct work {
    ncclComm_t comm;
    cudaStream_t stream;
    float **src, **dst;
    size_t tensors, count, calls;
    int peer;
};

void all_reduce(const struct work *w) {
    for (size_t call = 0; call < w->calls; call++)
        for (size_t t = 0; t < w->tensors; t++)
            CHECK(ncclAllReduce(w->src[t], w->dst[t], w->count, ncclFloat, ncclSum, w->comm, w->stream));
}

void all_gather(const struct work *w) {
    for (size_t call = 0; call < w->calls; call++)
        CHECK(ncclAllGather(w->src[0], w->dst[0], w->count, ncclFloat, w->comm, w->stream));
}

void put(const struct work *w) {
    for (size_t call = 0; call < w->calls; call++)
        nvshmemx_putmem_on_stream(w->dst[0], w->src[0], w->count * sizeof(float), w->peer, w->stream);
}

void barrier(const struct work *w) {
    for (size_t call = 0; call < w->calls; call++) nvshmemx_barrier_all_on_stream(w->stream);
}

#ifdef PROGRAM
/* usage: baseline RANK SIZE ID_FILE START_NS. Prints the milliseconds from START_NS to the sum. */
int main(int argc, char **argv) {
    CHECK(argc != 5);
    int rank = atoi(argv[1]), size = atoi(argv[2]);
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

    ncclUniqueId id;
    if (rank == 0) {
        CHECK(ncclGetUniqueId(&id));
        FILE *file = fopen(argv[3], "wb");
        CHECK(!file || fwrite(&id, sizeof id, 1, file) != 1 || fclose(file));
    }
    for (size_t got = rank == 0; !got; usleep(200)) {
        FILE *file = fopen(argv[3], "rb");
        if (file) {
            got = fread(&id, sizeof id, 1, file);
            fclose(file);
        }
    }
    ncclComm_t comm;
    CHECK(ncclCommInitRank(&comm, size, id, rank));

    float value = 1, *device;
    CHECK(cudaMalloc((void **)&device, sizeof value));
    CHECK(cudaMemcpyAsync(device, &value, sizeof value, cudaMemcpyHostToDevice, stream));
    CHECK(ncclAllReduce(device, device, 1, ncclFloat, ncclSum, comm, stream));
    CHECK(cudaMemcpyAsync(&value, device, sizeof value, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
    CHECK(value != (float)size);

    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (rank == 0) printf("%.1f\n", (double)(now.tv_sec * 1000000000LL + now.tv_nsec - atoll(argv[4])) / 1e6);
    CHECK(ncclCommDestroy(comm));
    return 0;
}
#endif
