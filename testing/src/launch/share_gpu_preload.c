/* Gives each rank its own settings for a shared GPU when another launcher starts the ranks.
 *
 * NCCL and MPS read these only from the environment, and changing the environment is safe only
 * while a process has one thread. A preloaded constructor runs at such a time, in any program.
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Ranks on this host, or 0 outside a launcher. Launchers that are started inside others come first. */
static long local_ranks(void) {
    static const char *const names[] = {
        "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
        "SLURM_STEP_NUM_TASKS", "WORLD_SIZE",
    };
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *value = getenv(names[i]);
        long ranks = value ? strtol(value, NULL, 10) : 0;
        if (ranks > 0) return ranks;
    }
    return 0;
}

__attribute__((constructor)) static void configure_rank(void) {
    char text[48];
    snprintf(text, sizeof text, "gpucomm-process-%ld", (long)getpid());
    setenv("NCCL_HOSTID", text, 1);

    long ranks = local_ranks();
    if (ranks > 0) {
        snprintf(text, sizeof text, "%ld", ranks < 100 ? 100 / ranks : 1);
        setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", text, 1);
    }
}
