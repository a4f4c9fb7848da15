// Runs CUDA C on the host. Each thread of a cluster of blocks is a fiber, and fibers take turns at barriers.
// The warp's instructions follow the fragment layouts of NVIDIA's PTX manual.
#include <algorithm>
#include <array>
#include <cmath>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <numeric>
#include <tuple>
#include <ucontext.h>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
using std::min;

static struct {
    unsigned x, y;
} threadIdx, blockIdx, blockDim, gridDim;

namespace gpu {
struct Fiber {
    jmp_buf at;
    bool is_done;
    unsigned exchanges;
    std::vector<std::pair<void*, const void*>> copies;
    // Hopper's, in their groups.
    std::deque<std::vector<std::function<void()>>> products;
    bool is_in_group;
};
struct Barrier {
    unsigned arrived, round;
};

constexpr unsigned MOST_CLUSTER = 2;
static Fiber fibers[1024], *running;
static Barrier cluster_barrier, block_barriers[MOST_CLUSTER][16], warp_barriers[32];
static unsigned cluster, first_block, dynamic_bytes;
static bool has_used_shared;
static jmp_buf scheduler;
static std::function<void()> kernel;
static unsigned long progress;

[[noreturn]] static void fault(const char* what) {
    fprintf(stderr, "fake GPU: %s\n", what);
    abort();
}

static unsigned own_block() { return blockIdx.x - first_block; }
static unsigned own_warp() { return (running - fibers) / 32; }

static void yield() {
    if (!_setjmp(running->at)) _longjmp(scheduler, 1);
}

static void arrive(Barrier& barrier, unsigned threads) {
    progress++;
    if (++barrier.arrived == threads) barrier = {0, barrier.round + 1};
}

static void await(Barrier& barrier, unsigned threads) {
    const unsigned round = barrier.round;
    arrive(barrier, threads);
    while (barrier.round == round) yield();
}

// Every lane offers a value, and sees all 32. Two sets take turns, since a lane may be one exchange ahead.
template <class T>
const T* exchange(const T& own) {
    static T offered[32][2][32];
    T* set = offered[own_warp()][running->exchanges++ % 2];
    set[threadIdx.x % 32] = own;
    await(warp_barriers[own_warp()], 32);
    return set;
}

static void fiber_main() {
    for (;;) {
        yield();
        kernel();
        running->is_done = true;
        progress++;
    }
}

static void run_cluster() {
    const unsigned threads = cluster * blockDim.x;
    for (static unsigned made; made < threads; made++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {malloc(1 << 17), 0, 1 << 17};
        makecontext(&context, fiber_main, 0);
        running = &fibers[made];
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    for (unsigned thread = 0; thread < threads; thread++) fibers[thread].is_done = fibers[thread].exchanges = 0;
    memset(block_barriers, 0, sizeof(block_barriers));
    has_used_shared = false;
    // Each warp runs as far ahead as it can, in an order that changes by cluster, so that a missing barrier shows.
    static unsigned long at_round, at_turn;
    static unsigned turn, lane;
    do {
        at_round = progress;
        for (turn = 0; turn < threads / 32; turn++) do {
                at_turn = progress;
                for (lane = 0; lane < 32; lane++) {
                    const unsigned thread = (first_block / cluster % 2 ? turn : threads / 32 - 1 - turn) * 32 + lane;
                    running = &fibers[thread];
                    threadIdx.x = thread % blockDim.x;
                    blockIdx.x = first_block + thread / blockDim.x;
                    if (!running->is_done && !_setjmp(scheduler)) _longjmp(running->at, 1);
                }
            } while (progress != at_turn);
    } while (progress != at_round);
    for (unsigned thread = 0; thread < threads; thread++)
        if (!fibers[thread].is_done) fault("some threads wait at a barrier that others never reach");
}

template <class T>
T read_argument(const void* bytes) {
    T argument;
    memcpy(&argument, bytes, sizeof(T));
    return argument;
}

// The arguments are copied at once, and the kernel runs when the result is called.
template <class... Parameters>
std::function<void()> launch(void (*function)(Parameters...), unsigned blocks_per_cluster, unsigned grid_x,
                             unsigned grid_y, unsigned threads, unsigned shared_bytes, void** arguments) {
    if (grid_x % blocks_per_cluster) fault("the grid is not in whole clusters");
    const auto copied = [=]<size_t... I>(std::index_sequence<I...>) {
        return std::tuple<Parameters...>(read_argument<Parameters>(arguments[I])...);
    }(std::index_sequence_for<Parameters...>());
    return [=] {
        kernel = [=] { std::apply(function, copied); };
        blockDim = {threads, 1};
        gridDim = {grid_x, grid_y};
        cluster = blocks_per_cluster;
        dynamic_bytes = shared_bytes;
        for (blockIdx.y = 0; blockIdx.y < grid_y; blockIdx.y++)
            for (first_block = 0; first_block < grid_x; first_block += cluster) run_cluster();
    };
}
}  // namespace gpu

#define LAUNCHER(name, cluster)                                                                                \
    extern "C" void launch_##name(unsigned x, unsigned y, unsigned threads, unsigned shared, void** arguments, \
                                  std::function<void()>* work) {                                               \
        *work = gpu::launch(name, cluster, x, y, threads, shared, arguments);                                  \
    }

static void __syncthreads() { gpu::await(gpu::block_barriers[gpu::own_block()][0], blockDim.x); }
static void __syncwarp() { gpu::await(gpu::warp_barriers[gpu::own_warp()], 32); }
static unsigned __shfl_sync(unsigned, unsigned value, unsigned lane) { return gpu::exchange(value)[lane]; }
static unsigned __shfl_up_sync(unsigned, unsigned value, unsigned step) {
    return gpu::exchange(value)[threadIdx.x % 32 - (threadIdx.x % 32 < step ? 0 : step)];
}
template <class T>
T __shfl_xor_sync(unsigned, T value, unsigned step) {
    return gpu::exchange(value)[threadIdx.x % 32 ^ step];
}
static unsigned __reduce_add_sync(unsigned, unsigned value) {
    const unsigned* values = gpu::exchange(value);
    return std::accumulate(values, values + 32, 0u);
}
static unsigned __ballot_sync(unsigned lanes, bool vote) { return __reduce_add_sync(lanes, vote << threadIdx.x % 32); }
static unsigned __popc(unsigned bits) { return __builtin_popcount(bits); }
static unsigned __ffs(unsigned bits) { return __builtin_ffs(bits); }
static float power_of_two(float exponent) { return exp2f(exponent); }
static float reciprocal(float value) { return 1.0f / value; }
static float rsqrtf(float value) { return 1.0f / sqrtf(value); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

static unsigned pack_bf16(float low, float high) {
    const auto round = [](float value) {
        const unsigned bits = __builtin_bit_cast(unsigned, value);
        return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}

// E4M3: to the nearest, ties to even, and no further than 448.
static unsigned pack_fp8(float low, float high) {
    const auto round = [](float value) -> unsigned {
        if (std::isnan(value)) return 0x7f;
        const float size = std::min(std::fabs(value), 448.0f);
        const int exponent = size < 0x1p-6f ? -6 : std::ilogb(size);
        return std::signbit(value) << 7 | (8 * (exponent + 6) + (int)std::nearbyint(std::ldexp(size, 3 - exponent)));
    };
    return round(low) | round(high) << 8;
}

// Until it is awaited, a copy leaves NaN where it is going.
static void start_copy(void* shared, const void* global) {
    if (((size_t)shared | (size_t)global) % 16) gpu::fault("cp.async needs addresses that are multiples of 16");
    memset(shared, 0xff, 16);
    gpu::running->copies.push_back({shared, global});
}

static void await_copies() {
    for (auto [to, from] : std::exchange(gpu::running->copies, {})) memcpy(to, from, 16);
}

template <bool TRANSPOSED>
void load_matrices(unsigned (&to)[4], const void* row) {
    if ((size_t)row % 16) gpu::fault("ldmatrix needs rows at multiples of 16");
    struct Row {
        unsigned short values[8];
    };
    const Row* rows = gpu::exchange(*(const Row*)row);
    const unsigned group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (unsigned matrix = 0; matrix < 4; matrix++, rows += 8) {
        const auto element = [&](unsigned i) {
            return TRANSPOSED ? rows[pair + i].values[group] : rows[group].values[pair + i];
        };
        to[matrix] = element(0) | (unsigned)element(1) << 16;
    }
}

static void multiply_tiles(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Fragments {
        unsigned a[4], b[2];
    };
    const Fragments* lanes = gpu::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    const auto half = [](unsigned pair, unsigned k) { return __uint_as_float(pair >> k % 2 * 16 << 16); };
    for (unsigned i = 0; i < 4; i++) {
        const unsigned row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
        for (unsigned k = 0; k < 16; k++)
            sums[i] += half(lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2], k) *
                       half(lanes[column * 4 + k % 8 / 2].b[k / 8], k);
    }
}
