// The source of kernels.ptx. A test compares the two, and writes the PTX anew if GPUCOMM_TEST_BLESS is
// set. It uses no header, so that the PTX suits every GPU from Volta on.
//
// All ranks run the same kernels in the same order and with the same grid, one kernel at a time. Each
// kernel hears from every peer before it ends. So when a rank begins kernel k, every peer has begun
// k - 1 and ended k - 2. The workspace has two halves that the kernels use in turn, and by that
// argument nobody still reads the half that kernel k writes.
//
// Every access that synchronizes has system scope, since the peers are other GPUs.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 MAX_RANKS = 8, MAX_BLOCKS = 128, THREADS = 512;

#define DEVICE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

enum Sum : u32 { NONE, F32, F16, BF16 };

// What one block of an uneven exchange tells its partner.
struct Header {
    u64 rows, row_bytes, rounds;
};

// The start of each rank's workspace. It begins as zeros.
struct Control {
    // Which half is next. Each block has a copy, so that no block reads what another is writing.
    u32 turn[MAX_BLOCKS];
    // How many barriers each block has passed, and how many each of its partners has come to.
    u32 passed[MAX_BLOCKS];
    u32 arrived[MAX_BLOCKS][32];
    Header headers[2][MAX_BLOCKS][MAX_RANKS];
};
static_assert(sizeof(Control) <= 1 << 17, "the host leaves that much room");

// In the host's memory.
struct Board {
    u64 gives_up, problem, found, allowed;
};

enum Problem : u64 { NO_PROBLEM, SHORT_SOURCE, NO_ROOM, OTHER_WIDTH };

struct Team {
    // The ranks' workspaces follow each other.
    u64 start, stride;
    volatile Board *board;
    u32 rank, size;

    __device__ u64 workspace(u32 of) const { return start + of * stride; }
};

struct Pack {
    u32 words[4];
};

DEVICE Control *control(const Team &team, u32 rank) { return reinterpret_cast<Control *>(team.workspace(rank)); }

// Ends a wait once the host has given up. Asking it takes microseconds, so a short wait never does.
struct Patience {
    u32 spins = 0;

    __device__ bool has_run_out(const Team &team) {
        if (++spins < 1024) return false;
        const bool gives_up = team.board->gives_up;
        spins = gives_up ? 1024 : 0;
        return gives_up;
    }
};

DEVICE u32 read_turn(const Team &team) {
    return *static_cast<volatile u32 *>(&control(team, team.rank)->turn[blockIdx.x]);
}

// The blocks share out the copies of those that this grid lacks.
DEVICE void pass_turn(const Team &team, u32 turn) {
    __syncthreads();
    const u32 block = blockIdx.x + threadIdx.x * gridDim.x;
    if (block < MAX_BLOCKS) control(team, team.rank)->turn[block] = turn ^ 1;
}

// ---- Sums ----

DEVICE float widen(Sum sum, u16 bits) {
    if (sum == BF16) return __uint_as_float(u32{bits} << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// To the nearest, and to the even one in a tie.
DEVICE u32 narrow(Sum sum, float value) {
    if (sum == BF16) {
        const u32 bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// Adds in the ranks' order, in `float`. It starts from rank 0's value, since 0 + -0 would lose a sign.
template <Sum SUM, u32 WORDS, u32 N>
DEVICE void add_as(Pack (&packs)[N], u32 count) {
    UNROLLED for (u32 at = 0; at < WORDS; at++) {
        float low = 0, high = 0;
        UNROLLED for (u32 rank = 0; rank < N; rank++) {
            if (rank >= 2 && rank >= count) continue;
            const u32 word = packs[rank].words[at];
            const float a = SUM == F32 ? __uint_as_float(word) : widen(SUM, word), b = widen(SUM, word >> 16);
            low = rank == 0 ? a : low + a;
            high = rank == 0 ? b : high + b;
        }
        packs[0].words[at] = SUM == F32 ? __float_as_uint(low) : narrow(SUM, low) | narrow(SUM, high) << 16;
    }
}

// Leaves the sum of the first `count` packs, which are at least two, in the first.
template <u32 WORDS, u32 N>
DEVICE void add(Sum sum, Pack (&packs)[N], u32 count) {
    if (sum == F32) add_as<F32, WORDS>(packs, count);
    else if (sum == F16) add_as<F16, WORDS>(packs, count);
    else add_as<BF16, WORDS>(packs, count);
}

// ---- Loads and stores of up to 16 bytes, past the first-level cache ----

DEVICE Pack load_whole(u64 address) {
    Pack it;
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(it.words[0]), "=r"(it.words[1]), "=r"(it.words[2]), "=r"(it.words[3])
                 : "l"(address)
                 : "memory");
    return it;
}

DEVICE void store_whole(u64 address, Pack it) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(it.words[0]), "r"(it.words[1]),
                 "r"(it.words[2]), "r"(it.words[3])
                 : "memory");
}

// The first `bytes` of `WORDS` words, at any address.
template <u32 WORDS>
DEVICE Pack load(u64 address, u32 bytes) {
    Pack it = {};
    if (WORDS == 4 && address % 16 == 0 && bytes >= 16) return load_whole(address);
    if (address % 4 == 0 && bytes >= 4 * WORDS) {
        UNROLLED for (u32 at = 0; at < WORDS; at++)
            asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(it.words[at]) : "l"(address + 4 * at) : "memory");
        return it;
    }
    ROLLED for (u32 at = min(bytes, 4 * WORDS); at-- > 0;) {
        u32 byte;
        asm volatile("ld.global.cg.u8 %0, [%1];" : "=r"(byte) : "l"(address + at) : "memory");
        UNROLLED for (u32 word = WORDS - 1; word > 0; word--)
            it.words[word] = it.words[word] << 8 | it.words[word - 1] >> 24;
        it.words[0] = it.words[0] << 8 | byte;
    }
    return it;
}

template <u32 WORDS>
DEVICE void store(u64 address, u32 bytes, Pack it) {
    if (WORDS == 4 && address % 16 == 0 && bytes >= 16) return store_whole(address, it);
    if (address % 4 == 0 && bytes >= 4 * WORDS) {
        UNROLLED for (u32 at = 0; at < WORDS; at++)
            asm volatile("st.global.u32 [%0], %1;" ::"l"(address + 4 * at), "r"(it.words[at]) : "memory");
        return;
    }
    ROLLED for (u32 at = 0; at < min(bytes, 4 * WORDS); at++) {
        asm volatile("st.global.u8 [%0], %1;" ::"l"(address + at), "r"(it.words[0]) : "memory");
        UNROLLED for (u32 word = 0; word < WORDS; word++)
            it.words[word] = it.words[word] >> 8 | (word + 1 < WORDS ? it.words[(word + 1) % WORDS] << 24 : 0);
    }
}

// ---- Small sizes: data with flags, and no barrier ----
//
// A line carries 8 bytes, as two 64-bit words that each hold 4 of them and a flag. A word is one
// relaxed access, so whoever sees its flag has its data, and nothing needs to be ordered. No value of
// the data is reserved. The receiver clears each line that it has read, so an old flag is never taken
// for a new one, and there is no epoch that could wrap around. The sender's next store to that line is
// two kernels later, and so comes after the end of the kernel that cleared it.

struct Exchange {
    // Rank p is sent the part at `src + p * src_stride`. Unless they are summed, its own goes to
    // `dst + p * dst_stride`.
    u64 src, dst, src_stride, dst_stride;
    // Where the lines are in a workspace, and the room for one sender's.
    u64 inbox, slot;
    u32 bytes;
    Sum sum;
    // The only rank that has data, or MAX_RANKS. The others then exchange one line, to hear from all.
    u32 root;
};

DEVICE void store_line(u64 address, u64 first, u64 second) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(first), "l"(second) : "memory");
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void gpucomm_flagged(const Team team, const Exchange it) {
    // On Hopper the host puts instructions here that let this launch overlap the end of the last kernel.
    asm volatile("// PROGRAMMATIC" ::: "memory");
    constexpr u64 FLAG = 1ull << 32;
    const u32 me = team.rank, turn = read_turn(team);
    const u32 first = (blockIdx.x * THREADS + threadIdx.x) * 8, step = gridDim.x * THREADS * 8;
    const u64 inbox = it.inbox + turn * team.size * it.slot;
    const auto has_data = [&](u32 rank) { return it.root == MAX_RANKS || it.root == rank; };

    ROLLED for (u32 at = first; at < it.bytes && (has_data(me) || at == 0); at += step) {
        Pack pack = {};
        ROLLED for (u32 nth = 1; nth < team.size; nth++) {
            const u32 peer = me + nth - (me + nth < team.size ? 0 : team.size);
            if (has_data(me) && (nth == 1 || it.src_stride))
                pack = load<2>(it.src + peer * it.src_stride + at, it.bytes - at);
            const u64 line = team.workspace(peer) + inbox + me * it.slot + 2 * at;
            store_line(line, FLAG | pack.words[0], FLAG | pack.words[1]);
        }
    }

    // A thread writes only bytes that it has sent by now, so the buffers may be the same.
    Patience patience;
    ROLLED for (u32 at = first; at < it.bytes; at += step) {
        const u64 lines = team.workspace(me) + inbox + 2 * at;
        const Pack own = has_data(me) ? load<2>(it.src + me * it.src_stride + at, it.bytes - at) : Pack{};
        u32 awaited = (it.root == MAX_RANKS || at == 0 ? (1 << team.size) - 1 : 1 << it.root) & ~(1 << me);
        Pack packs[MAX_RANKS];
        UNROLLED for (u32 rank = 0; rank < MAX_RANKS; rank++) packs[rank] = own;
        while (awaited && !patience.has_run_out(team)) {
            u64 words[MAX_RANKS][2] = {};
            UNROLLED for (u32 rank = 0; rank < MAX_RANKS; rank++) {
                if (!(awaited >> rank & 1)) continue;
                asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                             : "=l"(words[rank][0]), "=l"(words[rank][1])
                             : "l"(lines + rank * it.slot)
                             : "memory");
            }
            UNROLLED for (u32 rank = 0; rank < MAX_RANKS; rank++) {
                if (!(words[rank][0] & words[rank][1] & FLAG)) continue;
                packs[rank].words[0] = words[rank][0];
                packs[rank].words[1] = words[rank][1];
                store_line(lines + rank * it.slot, 0, 0);
                awaited &= ~(1 << rank);
            }
        }
        if (it.sum) add<2>(it.sum, packs, team.size);
        ROLLED for (u32 rank = 0; rank < (it.sum ? 1 : team.size); rank++) {
            if (has_data(rank)) store<2>(it.dst + rank * it.dst_stride + at, it.bytes - at, packs[0]);
            UNROLLED for (u32 next = 1; next < MAX_RANKS; next++) packs[next - 1] = packs[next];
        }
    }
    pass_turn(team, turn);
}

// ---- Large sizes: copies and sums, between barriers ----
//
// A barrier joins only the blocks of one number. That is enough, because a block has the same offsets
// in every part and every phase. The block's threads meet, one thread for each peer releases a count
// there and acquires the peer's, and the threads meet again. A release is cumulative, so all that any
// thread of the block did before is ordered before all that any thread of its partners does after.
//
// A partner is at most one barrier ahead, so the signed difference is right when the count wraps around.

struct Barriers {
    const Team &team;
    u32 passed;

    __device__ explicit Barriers(const Team &team)
        : team(team), passed(*static_cast<volatile u32 *>(&control(team, team.rank)->passed[blockIdx.x])) {}

    // Returns false if the host has given up. A block that has done nothing yet has nothing to
    // release: what came before it on its stream has ended, which makes it visible to the system.
    __device__ bool pass(bool releases) {
        __syncthreads();
        passed++;
        bool is_late = false;
        if (threadIdx.x == team.rank) {
            control(team, team.rank)->passed[blockIdx.x] = passed;
        } else if (threadIdx.x < team.size) {
            const u32 *there = &control(team, threadIdx.x)->arrived[blockIdx.x][team.rank];
            const u32 *here = &control(team, team.rank)->arrived[blockIdx.x][threadIdx.x];
            if (releases) asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(there), "r"(passed) : "memory");
            else asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(there), "r"(passed) : "memory");
            Patience patience;
            do {
                u32 arrived;
                asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(arrived) : "l"(here) : "memory");
                is_late = static_cast<int>(arrived - passed) < 0;
            } while (is_late && !patience.has_run_out(team));
        }
        if (!__syncthreads_or(is_late)) return true;
        // It takes its arrival back, so that a partner which starts only now leaves its buffers alone.
        if (threadIdx.x < team.size)
            *static_cast<volatile u32 *>(&control(team, threadIdx.x)->arrived[blockIdx.x][team.rank]) = passed - (1 << 30);
        return false;
    }
};

// Either each source goes to the target of its number, or their sum goes to all targets.
struct Phase {
    u64 from[MAX_RANKS], to[MAX_RANKS];
    // Of each source, and 0 for those that are not used.
    u32 bytes[MAX_RANKS];
    u32 sources, targets;
    Sum sum;
    u32 ends_in_barrier;
};

// Marks an address in the first half of a workspace, which stands for the half whose turn it is.
constexpr u64 IN_TURN = 1ull << 63;

struct Plan {
    Phase phases[3];
    u32 count, starts_with_barrier;
    u64 half;
};

// Keeps eight loads in flight for each thread: from N sources, at 8 / N offsets.
template <u32 N, bool IS_ALIGNED, bool MAY_SUM = true>
DEVICE void run(const Phase &phase) {
    constexpr u32 OFFSETS = MAX_RANKS / N;
    const u32 step = gridDim.x * THREADS * 16;
    const auto put = [](u64 address, u32 bytes, Pack pack) {
        IS_ALIGNED ? store_whole(address, pack) : store<4>(address, bytes, pack);
    };
    const bool sums = MAY_SUM && phase.sum;
    u32 longest = 0;
    UNROLLED for (u32 source = 0; source < N; source++) longest = max(longest, phase.bytes[source]);
    ROLLED for (u32 first = (blockIdx.x * THREADS + threadIdx.x) * 16; first < longest; first += OFFSETS * step) {
        Pack packs[OFFSETS][N] = {};
        UNROLLED for (u32 nth = 0; nth < OFFSETS; nth++) {
            UNROLLED for (u32 source = 0; source < N; source++) {
                const u32 at = first + nth * step, bytes = phase.bytes[source];
                const u64 address = phase.from[source] + at;
                if (at < bytes) packs[nth][source] = IS_ALIGNED ? load_whole(address) : load<4>(address, bytes - at);
            }
        }
        UNROLLED for (u32 nth = 0; nth < OFFSETS; nth++) {
            const u32 at = first + nth * step;
            if (sums && at < longest) {
                add<4>(phase.sum, packs[nth], phase.sources);
                ROLLED for (u32 target = 0; target < phase.targets; target++)
                    put(phase.to[target] + at, longest - at, packs[nth][0]);
            } else if (!sums) {
                UNROLLED for (u32 source = 0; source < N; source++)
                    if (at < phase.bytes[source])
                        put(phase.to[source] + at, phase.bytes[source] - at, packs[nth][source]);
            }
        }
    }
}

template <bool IS_ALIGNED>
DEVICE void follow(const Team &team, const Plan &plan) {
    __shared__ Phase phases[3];
    Barriers barriers(team);
    const u32 turn = read_turn(team);
    constexpr u32 WORDS = sizeof(Phase) / 8;
    if (threadIdx.x < 3 * WORDS) {
        const u64 word = reinterpret_cast<const u64 *>(plan.phases)[threadIdx.x];
        const bool is_in_turn = threadIdx.x % WORDS < 2 * MAX_RANKS && word & IN_TURN;
        reinterpret_cast<u64 *>(phases)[threadIdx.x] = is_in_turn ? word - IN_TURN + turn * plan.half : word;
    }
    pass_turn(team, turn);
    ROLLED for (u32 at = 0; at <= plan.count; at++) {
        const bool has_barrier = at == 0 ? plan.starts_with_barrier : phases[at - 1].ends_in_barrier;
        if (has_barrier && !barriers.pass(at > 0) || at == plan.count) return;
        const Phase &phase = phases[at];
        if (!IS_ALIGNED || phase.sources > 4) run<8, IS_ALIGNED>(phase);
        else if (phase.sources > 2) run<4, IS_ALIGNED>(phase);
        else run<2, IS_ALIGNED>(phase);
    }
}

// For addresses and lengths that are all multiples of 16.
extern "C" __global__ __launch_bounds__(THREADS, 2) void gpucomm_aligned(const Team team, const Plan plan) {
    follow<true>(team, plan);
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void gpucomm_unaligned(const Team team, const Plan plan) {
    follow<false>(team, plan);
}

// ---- Uneven parts, whose counts are on the device ----
//
// Each rank pushes its parts into a slot at each peer, and their counts with them, so one barrier orders
// both. A part that is larger than a slot takes several rounds, with a barrier before each reuse.

struct Uneven {
    u64 src_rows, dst_rows, row_bytes;
    // Where the first half is in a workspace, its size, and the room for one sender's part.
    u64 stage, half, slot;
};

// Tells the host, and keeps all later work from running until it has told the program.
DEVICE void refuse(const Team &team, Problem problem, u64 found, u64 allowed) {
    if (threadIdx.x != 0) return;
    team.board->found = found;
    team.board->allowed = allowed;
    __threadfence_system();
    team.board->problem = problem;
    while (!team.board->gives_up) {}
}

// `recv_counts` may be null.
extern "C" __global__ __launch_bounds__(THREADS, 2) void gpucomm_uneven(const Team team, const Uneven it, u64 src,
                                                                       const u32 *send_counts, u64 dst,
                                                                       u32 *recv_counts) {
    __shared__ Phase phase;
    // The rows of each part that is sent, and of each that is received.
    __shared__ u64 rows[2][MAX_RANKS];
    __shared__ Header theirs[MAX_RANKS];
    Barriers barriers(team);
    const u32 me = team.rank, peer = threadIdx.x, turn = read_turn(team);
    if (peer < team.size) rows[0][peer] = send_counts[peer];
    pass_turn(team, turn);

    u64 total = 0, most = 0;
    ROLLED for (u32 rank = 0; rank < team.size; rank++) total += rows[0][rank], most = max(most, rows[0][rank]);
    if (total > it.src_rows) return refuse(team, SHORT_SOURCE, total, it.src_rows);
    u64 rounds = max((most * it.row_bytes + it.slot - 1) / it.slot, 1ull);
    if (peer < team.size) control(team, peer)->headers[turn][blockIdx.x][me] = {rows[0][peer], it.row_bytes, rounds};

    ROLLED for (u64 step = 0; step < 2 * rounds; step++) {
        const u32 receives = step % 2;
        if (step > 0 && !barriers.pass(true)) return;
        if (step == 1) {
            if (peer < team.size) {
                const volatile Header &header = control(team, me)->headers[turn][blockIdx.x][peer];
                theirs[peer] = {header.rows, header.row_bytes, header.rounds};
                rows[1][peer] = static_cast<u32>(theirs[peer].rows);
            }
            __syncthreads();
            total = 0;
            ROLLED for (u32 rank = 0; rank < team.size; rank++) {
                const u64 row_bytes = theirs[rank].row_bytes;
                if (row_bytes != it.row_bytes) return refuse(team, OTHER_WIDTH, row_bytes, it.row_bytes);
                total += rows[1][rank], rounds = max(rounds, theirs[rank].rounds);
            }
            if (total > it.dst_rows) return refuse(team, NO_ROOM, total, it.dst_rows);
            if (recv_counts && blockIdx.x == 0 && peer < team.size) recv_counts[peer] = rows[1][peer];
        }
        if (peer < MAX_RANKS) {
            const u64 done = step / 2 * it.slot, bytes = peer < team.size ? rows[receives][peer] * it.row_bytes : 0;
            u64 part = (receives ? dst : src) + done;
            ROLLED for (u32 rank = 0; rank < min(peer, team.size); rank++) part += rows[receives][rank] * it.row_bytes;
            const u64 slots = team.workspace(receives ? me : peer) + it.stage + turn * it.half;
            const u64 slot = slots + (receives ? peer : me) * it.slot;
            phase.from[peer] = receives ? slot : part;
            phase.to[peer] = receives ? part : slot;
            phase.bytes[peer] = bytes > done ? min(bytes - done, it.slot) : 0;
        }
        __syncthreads();
        run<8, false, false>(phase);
    }
}

// Lets the host get ahead of the GPU, so that a measurement shows the GPU's time alone.
extern "C" __global__ void gpucomm_pause(u64 nanoseconds) {
    u64 start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
}
