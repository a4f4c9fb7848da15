
// Hopper's own instructions. A kernel that uses them has three warpgroups of 128 threads. The first, the producer, has
// the copy engine fill a ring of tiles in shared memory. The two consumers multiply the tiles on the tensor cores.

constexpr unsigned WARPGROUP = 128, CONSUMERS = 2;
// The rows of the sums that a consumer has.
constexpr unsigned CONSUMER_ROWS = 64;

// The tensor cores read rows of 64 values, which are swizzled: piece p of 16 bytes in row r lies at p ^ (r % 8).
constexpr unsigned PANEL_WIDTH = 64;

template <unsigned ROWS>
struct __align__(1024) Panel {
    Value rows[ROWS][PANEL_WIDTH];
};

__device__ inline unsigned swizzled(unsigned row, unsigned column) { return column % PANEL_WIDTH ^ row % 8 * 8; }

// An mbarrier. A phase of it ends when all its threads and all the bytes that they announced have arrived.
struct Barrier {
    unsigned long long state;
};

// The driver's CUtensorMap, which tells the copy engine of a matrix and of the box that one copy takes from it.
struct __align__(128) TensorMap {
    unsigned long long words[16];
};

#ifdef __CUDACC__
// The launch gives a block all the shared memory that it can have.
__device__ inline void* dynamic_shared() {
    extern __shared__ __align__(1024) char bytes[];
    return bytes;
}

__device__ inline void keep_few_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
__device__ inline void take_many_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

// Barriers that only some threads of the block meet at. Those that only arrive do not wait.
__device__ inline void sync_at(unsigned name, unsigned threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline void arrive_at(unsigned name, unsigned threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Orders this thread's writes to shared memory before those accesses that the copy engine and the tensor cores make.
__device__ inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void set_up(Barrier& barrier, unsigned arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

__device__ inline void arrive(Barrier& barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// At the barrier that lies in the same place in a block of this cluster.
__device__ inline void arrive_in_block(Barrier& barrier, unsigned block) {
    asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
                 ::"r"(shared_address(&barrier)), "r"(block) : "memory");
}

__device__ inline void announce(Barrier& barrier, unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

__device__ inline void await_phase(Barrier& barrier, unsigned parity) {
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
                 ::"r"(shared_address(&barrier)), "r"(parity) : "memory");
}

__device__ inline void copy_bytes(void* shared, const void* global, unsigned bytes, Barrier& barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

// The copy engine caches maps by their address, so one in global memory needs this before its first use.
__device__ inline void acquire_map(const TensorMap* map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
}

// What lies outside the matrix arrives as zeros.
__device__ inline void copy_box(void* shared, const TensorMap* map, unsigned row, unsigned column, Barrier& barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(shared)), "l"(map), "r"(column), "r"(row), "r"(shared_address(&barrier)) : "memory");
}

__device__ inline void copy_box_to_both_blocks(void* shared, const TensorMap* map, unsigned row, unsigned column,
                                               Barrier& barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(shared)), "l"(map), "r"(column), "r"(row), "r"(shared_address(&barrier)),
                 "h"((unsigned short)3) : "memory");
}

// The L2 cache does the adding, so the thread waits for no load.
__device__ inline void add_pair(float* to, float first, float second) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(first), "f"(second));
}

// Products run in the background, in groups that lie between these two calls.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until no more than the latest LEFT groups are running.
template <unsigned LEFT>
__device__ inline void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

// The compiler does not know when a product uses its sums. It moves no access to them across this.
template <unsigned N>
__device__ inline void pin(float (&sums)[N]) {
#pragma unroll
    for (unsigned i = 0; i < N; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define FIRST_30 TEN() TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define FIRST_120 FIRST_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
#define SUMS_OF_64 FIRST_30 "%30, %31"
#define SUMS_OF_128 FIRST_60 "%60, %61, %62, %63"
#define SUMS_OF_256 FIRST_120 "%120, %121, %122, %123, %124, %125, %126, %127"
#define PRODUCT(kind, sums) "wgmma.mma_async.sync.aligned." kind " {" sums "}, "
#define IN_BF16(columns) PRODUCT("m64n" #columns "k16.f32.bf16.bf16", SUMS_OF_##columns)
#define WITH_ADDS(operand, product) "{ .reg .pred adds; setp.ne.b32 adds, " operand ", 0; " product " }"

// wgmma's descriptor: the address, the bytes between panels and those between eight rows, each in 16s, and the swizzle.
__device__ inline unsigned long long describe(const Value* first, unsigned panel_bytes = 16) {
    return shared_address(first) / 16 % (1 << 14) | panel_bytes / 16 << 16 | 1024ull / 16 << 32 | 1ull << 62;
}

// sums (64 x 2N) = a (64 x 16) * transpose(b (2N x 16)), or += if it `adds`. Both start in a panel's row 8i, unswizzled.
// A warp has 16 rows. As with mma, a lane has rows lane / 4 and 8 on, and of every eight columns the two from
// 2 * (lane % 4).
template <unsigned N>
__device__ inline void multiply_panels(float (&sums)[N], const Value* a, const Value* b, bool adds) {
#define OPERANDS "l"(describe(a)), "l"(describe(b)), "r"((unsigned)adds)
    if constexpr (N == 32)
        asm volatile(WITH_ADDS("%34", IN_BF16(64) "%32, %33, adds, 1, 1, 0, 0;") : SUMS_32(0) : OPERANDS);
    else if constexpr (N == 64)
        asm volatile(WITH_ADDS("%66", IN_BF16(128) "%64, %65, adds, 1, 1, 0, 0;") : SUMS_64(0) : OPERANDS);
    else
        asm volatile(WITH_ADDS("%130", IN_BF16(256) "%128, %129, adds, 1, 1, 0, 0;") : SUMS_64(0), SUMS_64(64) : OPERANDS);
#undef OPERANDS
}

// The same for 256 columns, with 32 FP8 codes in place of each 16 values. The tensor cores keep fewer bits of these sums
// than f32 has. docs/gpu.md says what that costs.
__device__ inline void multiply_codes(float (&sums)[128], const Value* a, const Value* b, bool adds) {
    asm volatile(WITH_ADDS("%130", PRODUCT("m64n256k32.f32.e4m3.e4m3", SUMS_OF_256) "%128, %129, adds, 1, 1;")
                 : SUMS_64(0), SUMS_64(64) : "l"(describe(a)), "l"(describe(b)), "r"((unsigned)adds));
}

// sums (64 x 2N) += a (64 x 16) * b (16 x 2N). `a` is in registers as for mma, and `b` goes on in the next panels.
template <unsigned N>
__device__ inline void multiply_held(float (&sums)[N], const unsigned (&a)[4], const Value* b, unsigned panel_bytes) {
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe(b, panel_bytes))
    if constexpr (N == 32)
        asm volatile(IN_BF16(64) "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;" : SUMS_32(0) : OPERANDS);
    else if constexpr (N == 64)
        asm volatile(IN_BF16(128) "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;" : SUMS_64(0) : OPERANDS);
    else
        asm volatile(IN_BF16(256) "{%128, %129, %130, %131}, %132, 1, 1, 1, 1;" : SUMS_64(0), SUMS_64(64) : OPERANDS);
#undef OPERANDS
}
#endif

// The barriers of a ring of tiles. Both sides count the tiles from the kernel's start.
template <unsigned STAGES>
struct Ring {
    Barrier filled[STAGES], emptied[STAGES];

    __device__ void start(unsigned producers, unsigned consumers) {
        for (unsigned stage = 0; stage < STAGES; stage++) {
            set_up(filled[stage], producers);
            set_up(emptied[stage], consumers);
        }
    }

    // A new barrier counts as having ended a phase of parity 1, so the first round does not wait.
    __device__ void await_room(unsigned tile) { await_phase(emptied[tile % STAGES], ~(tile / STAGES) & 1); }
    __device__ void await_tile(unsigned tile) { await_phase(filled[tile % STAGES], tile / STAGES & 1); }
};

// 0 for the producer. The shuffle tells the compiler that a warp agrees on it.
__device__ inline unsigned own_warpgroup() { return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0); }

// A consumer thread's first row among those of its warpgroup. Its second is 8 on.
__device__ inline unsigned own_sums_row() { return threadIdx.x % WARPGROUP / WARP * 16 + threadIdx.x % WARP / 4; }

// Rounds 32 columns of one of a thread's two rows, whose sums start at `sums`. Four lanes have a pair from each run of
// eight columns. They trade, so that lane i of them has the whole of run i, and stores 16 bytes at once.
__device__ inline Pairs own_run(const float* sums, float factor) {
    Pairs pairs;
#pragma unroll
    for (unsigned run = 0; run < 4; run++) pairs.values[run] = pack_bf16(factor * sums[4 * run], factor * sums[4 * run + 1]);
#pragma unroll
    for (unsigned step = 1; step <= 2; step++) {
        const bool is_upper = threadIdx.x & step;
#pragma unroll
        for (unsigned low = 0; low < 4; low++) {
            if (low & step) continue;
            unsigned &first = pairs.values[low], &second = pairs.values[low + step];
            const unsigned given = __shfl_xor_sync(ALL_LANES, is_upper ? first : second, step);
            first = is_upper ? given : first;
            second = is_upper ? second : given;
        }
    }
    return pairs;
}
