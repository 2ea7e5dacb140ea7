// Records in the device code how its headers lay out the structs of NCCL's device API. The `nccl`
// crate reads the variable at the end, whose name has the version of this format.
//
// It begins with entries, up to one with no name. The first has NCCL's release. An entry gives the
// offset and the size of a struct in the variable, or of a field in its struct. For a constant, the
// offset is its value. A size of 0 means that this release lacks it.

#include <nccl_device.h>

#include <cstddef>

namespace gpucomm_layout {

struct Entry {
    char name[40];
    unsigned offset, size;
};

#ifdef NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
#define GPUCOMM_REQUIREMENTS NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
#else
#define GPUCOMM_REQUIREMENTS {}
#endif
using requirements = ncclDevCommRequirements_t;

#ifdef NCCL_COMM_PROPERTIES_INITIALIZER
#define GPUCOMM_PROPERTIES NCCL_COMM_PROPERTIES_INITIALIZER
using properties = ncclCommProperties_t;
constexpr unsigned PROPERTIES_SIZE = sizeof(properties);
#else
#define GPUCOMM_PROPERTIES {}
struct properties {};
constexpr unsigned PROPERTIES_SIZE = 0;
#endif

#define GPUCOMM_ALL(FIELD, CONSTANT)          \
    FIELD(requirements, lsaMultimem)          \
    FIELD(requirements, barrierCount)         \
    FIELD(requirements, lsaBarrierCount)      \
    FIELD(requirements, railGinBarrierCount)  \
    FIELD(requirements, worldGinBarrierCount) \
    FIELD(requirements, ginForceEnable)       \
    FIELD(requirements, ginConnectionType)    \
    FIELD(requirements, ginContextCount)      \
    FIELD(requirements, ginSignalCount)       \
    FIELD(requirements, ginCounterCount)      \
    FIELD(properties, deviceApiSupport)       \
    FIELD(properties, multimemSupport)        \
    FIELD(properties, ginType)                \
    FIELD(properties, railedGinType)          \
    FIELD(properties, nLsaTeams)              \
    CONSTANT(NCCL_GIN_CONNECTION_FULL)        \
    CONSTANT(NCCL_GIN_CONNECTION_RAIL)

// The second template is chosen wherever `offset` and `size` compile.
#define GPUCOMM_PROBE(id, offset, size)                                          \
    template <typename T, typename = void>                                       \
    struct id {                                                                  \
        static constexpr unsigned OFFSET = 0, SIZE = 0;                          \
    };                                                                           \
    template <typename T>                                                        \
    struct id<T, decltype(void(size))> {                                         \
        static constexpr unsigned OFFSET = offset, SIZE = size;                  \
    };
#define GPUCOMM_PROBE_FIELD(type, field) \
    GPUCOMM_PROBE(of_##field, offsetof(T, field), sizeof(T::field))
#define GPUCOMM_PROBE_CONSTANT(name)                                   \
    GPUCOMM_PROBE(of_##name, decltype(T::ginConnectionType)::name,     \
                  sizeof(decltype(T::ginConnectionType)::name))
GPUCOMM_ALL(GPUCOMM_PROBE_FIELD, GPUCOMM_PROBE_CONSTANT)

#define GPUCOMM_FIELD(type, field) {#type "." #field, of_##field<type>::OFFSET, of_##field<type>::SIZE},
#define GPUCOMM_CONSTANT(name) {#name, of_##name<requirements>::OFFSET, of_##name<requirements>::SIZE},

struct Layout {
    Entry entries[32];
    requirements default_requirements;
    properties default_properties;
};

static_assert(alignof(ncclDevComm) <= 16 && alignof(Layout) <= 16, "gpucomm aligns them to 16 bytes");
static_assert(sizeof(ncclTeam) == 3 * sizeof(int) && offsetof(ncclTeam, nRanks) == 0 &&
                  offsetof(ncclTeam, rank) == sizeof(int) && offsetof(ncclTeam, stride) == 2 * sizeof(int),
              "this NCCL has another ncclTeam than gpucomm knows; update gpucomm");

extern "C" {
__device__ __attribute__((used)) Layout gpucomm_nccl_layout_1 = {
    {{"release", NCCL_VERSION_CODE, 4},
     {"ncclDevComm", 0, sizeof(ncclDevComm)},
     {"requirements", offsetof(Layout, default_requirements), sizeof(requirements)},
     {"properties", offsetof(Layout, default_properties), PROPERTIES_SIZE},
     GPUCOMM_ALL(GPUCOMM_FIELD, GPUCOMM_CONSTANT)},
    GPUCOMM_REQUIREMENTS,
    GPUCOMM_PROPERTIES,
};
}

}  // namespace gpucomm_layout
