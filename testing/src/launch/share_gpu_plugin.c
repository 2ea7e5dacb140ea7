/* An environment plugin for NCCL, which lets ranks on one GPU be one host where NCCL allows that.
 *
 * Only the process knows which NCCL it has loaded, and NCCL tells its plugin. A release that is too
 * old sees the environment as it is, with a host id for each rank, and so uses sockets.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* The blocks of all ranks must fit the GPU at once, and multicast needs a GPU for each rank. */
static const char *const defaults[][2] = {
    {"NCCL_MULTI_RANK_GPU_ENABLE", "1"},
    {"NCCL_MAX_CTAS", "4"},
    {"NCCL_NVLS_ENABLE", "0"},
};

static int is_one_host;

static int start(uint8_t major, uint8_t minor, uint8_t patch, const char *suffix) {
    (void)suffix;
    is_one_host = major * 10000 + minor * 100 + patch >= 23003;
    return 0;
}

static int stop(void) { return 0; }

static const char *variable(const char *name) {
    const char *value = getenv(name);
    if (!is_one_host) return value;
    if (strcmp(name, "NCCL_HOSTID") == 0) return NULL;
    for (size_t i = 0; !value && i < sizeof defaults / sizeof *defaults; i++) {
        if (strcmp(name, defaults[i][0]) == 0) value = defaults[i][1];
    }
    return value;
}

const struct {
    const char *name;
    int (*start)(uint8_t, uint8_t, uint8_t, const char *);
    int (*stop)(void);
    const char *(*variable)(const char *);
} ncclEnvPlugin_v1 = {"gpucomm", start, stop, variable};
