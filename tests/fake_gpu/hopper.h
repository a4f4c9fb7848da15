// Hopper's instructions, as NVIDIA's PTX manual has them. What runs in the background on a card runs here only when it
// is waited for, so that a tile which is read or released too early shows.
#include "tensor_map.h"

namespace gpu {
constexpr size_t SHARED_BYTES = 227 << 10;
alignas(1024) static char shared_memory[MOST_CLUSTER][SHARED_BYTES];

struct Copy {
    char* to;
    std::vector<char> bytes;
};
struct Phases {
    unsigned arrivals, missing_arrivals, parity;
    long missing_bytes;
    std::vector<Copy> copies;
};
static std::map<const void*, Phases> phases;

template <class T>
T* in_block(T* shared, unsigned block) {
    const size_t offset = (const char*)shared - shared_memory[own_block()];
    if (offset >= SHARED_BYTES) fault("an address is not in shared memory");
    return (T*)(shared_memory[block] + offset);
}

static void count(const void* barrier, unsigned arrivals, long bytes) {
    Phases& own = phases.at(barrier);
    if (own.missing_arrivals < arrivals) fault("too many threads arrive at an mbarrier");
    own.missing_arrivals -= arrivals;
    own.missing_bytes += bytes;
    progress++;
    if (own.missing_arrivals || own.missing_bytes) return;
    own.missing_arrivals = own.arrivals;
    own.parity ^= 1;
}

static void start_bulk_copy(void* to, std::vector<char> bytes, const void* barrier) {
    memset(to, 0xff, bytes.size());
    phases.at(barrier).copies.push_back({(char*)to, std::move(bytes)});
    progress++;
}

// The 128-byte swizzle is a function of the address.
static size_t swizzle(size_t address) { return address ^ (address >> 7 & 7) << 4; }

static std::vector<char> box(const void* shared, const void* opaque, unsigned row, unsigned column) {
    if ((size_t)shared % 1024 || (size_t)opaque % 64) fault("a swizzled box or its map is misaligned");
    const Map& map = *(const Map*)opaque;
    std::vector<char> bytes(128 * map.box_rows);
    for (size_t i = 0; i < map.box_rows && row + i < map.rows; i++)
        for (size_t j = 0; j < 64 && column + j < map.width; j++)
            memcpy(&bytes[swizzle(128 * i + 2 * j)], map.start + (row + i) * map.stride + 2 * (column + j), 2);
    return bytes;
}

static const void* panel_start(const void* first) {
    if ((size_t)first % 16 || (size_t)first % 1024 >= 128) fault("wgmma's matrix does not start in a row 8i");
    return in_block(first, own_block());
}

static float from_bf16(const void* panel, size_t offset) {
    return __uint_as_float(*(const unsigned short*)swizzle((size_t)panel + offset) << 16);
}

static float from_fp8(const void* panel, size_t offset) {
    const int code = *(const unsigned char*)swizzle((size_t)panel + offset), exponent = code >> 3 & 15;
    const float size = exponent ? __uint_as_float((exponent + 120) << 23 | (code & 7) << 20) : (code & 7) * 0x1p-9f;
    return (code & 0x7f) == 0x7f ? NAN : code >> 7 ? -size : size;
}

// `term` gives the product at a row of the 64, a column and a depth.
template <unsigned N, class Term>
void start_product(float (&sums)[N], bool adds, unsigned depth, Term term) {
    if (!running->is_in_group) fault("wgmma needs a fence before it");
    const unsigned first_row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    running->products.back().push_back([=, &sums] {
        for (unsigned i = 0; i < N; i++) {
            float sum = adds ? sums[i] : 0.0f;
            for (unsigned k = 0; k < depth; k++) sum += term(first_row + i / 2 % 2 * 8, i / 4 * 8 + pair + i % 2, k);
            sums[i] = sum;
        }
    });
}
}  // namespace gpu

// A kernel finds NaN in it.
static void* dynamic_shared() {
    if (gpu::dynamic_bytes != gpu::SHARED_BYTES) gpu::fault("the launch gave too little shared memory");
    if (!gpu::has_used_shared) memset(gpu::shared_memory, 0xff, sizeof(gpu::shared_memory)), gpu::phases.clear();
    gpu::has_used_shared = true;
    return gpu::shared_memory[gpu::own_block()];
}

static void keep_few_registers() {}
static void take_many_registers() {}
static void publish_shared() {}
static void acquire_map(const void*) {}
static void pin(const float*) {}

static void sync_at(unsigned name, unsigned threads) { gpu::await(gpu::block_barriers[gpu::own_block()][name], threads); }
static void arrive_at(unsigned name, unsigned threads) { gpu::arrive(gpu::block_barriers[gpu::own_block()][name], threads); }
static void sync_cluster() { gpu::await(gpu::cluster_barrier, gpu::cluster * blockDim.x); }

static void set_up(auto& barrier, unsigned arrivals) { gpu::phases[gpu::in_block(&barrier, gpu::own_block())] = {arrivals, arrivals}; }
static void arrive(auto& barrier) { gpu::count(&barrier, 1, 0); }
static void arrive_in_block(auto& barrier, unsigned block) { gpu::count(gpu::in_block(&barrier, block), 1, 0); }
static void announce(auto& barrier, unsigned bytes) { gpu::count(&barrier, 1, bytes); }

static void await_phase(auto& barrier, unsigned parity) {
    gpu::Phases& own = gpu::phases.at(&barrier);
    while (own.parity == parity) {
        if (own.missing_arrivals || own.copies.empty()) {
            gpu::yield();
            continue;
        }
        for (const gpu::Copy& copy : std::exchange(own.copies, {})) {
            memcpy(copy.to, copy.bytes.data(), copy.bytes.size());
            gpu::count(&barrier, 0, -(long)copy.bytes.size());
        }
    }
}

static void copy_bytes(void* shared, const void* global, unsigned bytes, auto& barrier) {
    if (((size_t)shared | (size_t)global | bytes) % 16) gpu::fault("a bulk copy needs multiples of 16");
    gpu::start_bulk_copy(shared, {(const char*)global, (const char*)global + bytes}, &barrier);
}

static void copy_box(void* shared, const void* map, unsigned row, unsigned column, auto& barrier) {
    gpu::start_bulk_copy(shared, gpu::box(shared, map, row, column), &barrier);
}

static void copy_box_to_both_blocks(void* shared, const void* map, unsigned row, unsigned column, auto& barrier) {
    for (unsigned block = 0; block < 2; block++)
        gpu::start_bulk_copy(gpu::in_block(shared, block), gpu::box(shared, map, row, column), gpu::in_block(&barrier, block));
}

static void add_pair(float* to, float first, float second) {
    if ((size_t)to % 8) gpu::fault("red.v2 needs an address that is a multiple of 8");
    to[0] += first;
    to[1] += second;
}

static void begin_products() { gpu::running->is_in_group = true, gpu::running->products.emplace_back(); }
static void commit_products() { gpu::running->is_in_group = false; }

// A warp runs it as one.
template <unsigned LEFT>
void await_products() {
    for (auto& groups = gpu::running->products; groups.size() > LEFT; groups.pop_front())
        for (const auto& product : groups.front()) product();
    __syncwarp();
}

template <unsigned N>
void multiply_panels(float (&sums)[N], const void* a, const void* b, bool adds) {
    gpu::start_product(sums, adds, 16, [a = gpu::panel_start(a), b = gpu::panel_start(b)](unsigned row, unsigned column, unsigned k) {
        return gpu::from_bf16(a, 128 * row + 2 * k) * gpu::from_bf16(b, 128 * column + 2 * k);
    });
}

static void multiply_codes(float (&sums)[128], const void* a, const void* b, bool adds) {
    gpu::start_product(sums, adds, 32, [a = gpu::panel_start(a), b = gpu::panel_start(b)](unsigned row, unsigned column, unsigned k) {
        return gpu::from_fp8(a, 128 * row + k) * gpu::from_fp8(b, 128 * column + k);
    });
}

template <unsigned N>
void multiply_held(float (&sums)[N], const unsigned (&a)[4], const void* b, unsigned panel_bytes) {
    using Fragment = std::array<unsigned, 4>;
    const Fragment* four = gpu::exchange(std::to_array(a)) + threadIdx.x % 32 / 4 * 4;
    const std::array<Fragment, 4> lanes = {four[0], four[1], four[2], four[3]};
    gpu::start_product(sums, true, 16, [=, b = gpu::panel_start(b)](unsigned row, unsigned column, unsigned k) {
        const unsigned pair = lanes[k % 8 / 2][row % 16 / 8 + k / 8 * 2];
        return __uint_as_float(pair >> k % 2 * 16 << 16) * gpu::from_bf16(b, column / 64 * panel_bytes + 128 * k + column % 64 * 2);
    });
}
