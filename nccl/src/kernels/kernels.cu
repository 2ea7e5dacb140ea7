// The source of kernels.ptx. A test compares the two, and writes the PTX anew if GPUCOMM_TEST_BLESS is
// set. It uses no header, so that the PTX suits every GPU and driver that NCCL supports.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// In the order of `DataType`.
enum Type : u32 { I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64 };

struct Transfer {
    const u8 *src;
    u8 *dst;
    u64 bytes;
};

struct Table {
    Transfer rows[128];
};

struct Half {
    u16 bits;

    __device__ explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }

    __device__ operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

struct Brain {
    u16 bits;

    // Rounds to nearest, ties to even.
    __device__ explicit Brain(float value) {
        u32 wide = __float_as_uint(value);
        bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }

    __device__ operator float() const { return __uint_as_float(u32(bits) << 16); }
};

// Calls `visit` with this thread's share of the indices in [start, end).
template <class Visit> static __device__ void for_each(u64 start, u64 end, Visit visit) {
    u64 stride = u64(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (u64 at = start + u64(blockIdx.x) * blockDim.x + threadIdx.x; at < end; at += stride) {
        visit(at);
    }
}

template <class Word> static __device__ void copy(Transfer row) {
    u64 words = row.bytes / sizeof(Word);
    for_each(0, words, [=](u64 at) { ((Word *)row.dst)[at] = ((const Word *)row.src)[at]; });
    for_each(words * sizeof(Word), row.bytes, [=](u64 at) { row.dst[at] = row.src[at]; });
}

// Block row y takes row y of the table.
extern "C" __global__ void gpucomm_copy_many(const Table table) {
    Transfer row = table.rows[blockIdx.y];
    u64 both = u64(row.src) | u64(row.dst);
    both % 16 == 0 ? copy<uint4>(row) : both % 4 == 0 ? copy<u32>(row) : copy<u8>(row);
}

template <class T> static __device__ void add(const void *src, void *dst, u64 len) {
    for_each(0, len, [=](u64 at) { ((T *)dst)[at] = T(((T *)dst)[at] + ((const T *)src)[at]); });
}

extern "C" __global__ void gpucomm_add(const void *src, void *dst, u64 len, Type type) {
    switch (type) {
    case I8: case U8: return add<u8>(src, dst, len);
    case I16: case U16: return add<u16>(src, dst, len);
    case I32: case U32: return add<u32>(src, dst, len);
    case I64: case U64: return add<u64>(src, dst, len);
    case F16: return add<Half>(src, dst, len);
    case BF16: return add<Brain>(src, dst, len);
    case F32: return add<float>(src, dst, len);
    case F64: return add<double>(src, dst, len);
    }
}

// Reads a float of at most 32 bits.
static __device__ float load(const void *src, u64 at, Type type) {
    return type == F16    ? float(((const Half *)src)[at])
           : type == BF16 ? float(((const Brain *)src)[at])
                          : ((const float *)src)[at];
}

extern "C" __global__ void gpucomm_widen(const void *src, float *dst, u64 len, Type type) {
    for_each(0, len, [=](u64 at) { dst[at] = load(src, at, type); });
}

// The block holds whole warps.
extern "C" __global__ void gpucomm_add_squares(const void *src, double *total, u64 len, Type type) {
    double sum = 0;
    for_each(0, len, [&](u64 at) {
        double value = type == F64 ? ((const double *)src)[at] : load(src, at, type);
        sum += value * value;
    });
#pragma unroll 1
    for (int distance = 16; distance > 0; distance /= 2) {
        sum += __shfl_down_sync(~0u, sum, distance);
    }
    if (threadIdx.x % 32 == 0) {
        atomicAdd(total, sum);
    }
}
