
// The gated delta rule over a trie, by the formulas of the CPU's `delta_chunk.rs`.

constexpr unsigned CHUNK = 16;
// The columns of the state that one block has.
constexpr unsigned COLUMNS = 64;
// What `load` and `save` may be besides a slot. Without a slot to load, a chunk goes on from the one before.
constexpr unsigned NO_SLOT = 0xffffffff, ZEROS = 0xfffffffe;

// Positions of one path. The nodes past `count` repeat the last, and those before `shared` have their outputs from
// another path.
struct __align__(16) Chunk {
    unsigned nodes[CHUNK], count, shared, load, save;
};

// Block x takes some columns of a walk, which has the chunks from walks[w] up to walks[w + 1]. Block y takes a value head.
//
// `saved` is [slots, value heads, VALUE, KEY], in the order of the threads' registers. `out` is [nodes, value heads,
// value_dim], and is still to be normed.
#define DELTA_RULE                                                                                                     \
    extern "C" __global__ void __launch_bounds__(128)                                                                  \
        delta_rule(const unsigned* walks, const Chunk* chunks, Prepared inputs, const Solution* solutions, float* saved, \
                   unsigned value_dim, float* __restrict__ out)

// A thread's part of the state.
template <unsigned SIZE>
struct State {
    float values[SIZE];

    __device__ static float* place(float* saved, unsigned slot) {
        const size_t part = ((size_t)slot * gridDim.y + blockIdx.y) * (VALUE / COLUMNS) + blockIdx.x % (VALUE / COLUMNS);
        return saved + part * COLUMNS * KEY + threadIdx.x;
    }

    __device__ void load(float* saved, unsigned slot) {
        if (slot == NO_SLOT) return;
#pragma unroll
        for (unsigned i = 0; i < SIZE; i++) values[i] = slot == ZEROS ? 0.0f : place(saved, slot)[i * (COLUMNS * KEY / SIZE)];
    }

    __device__ void save(float* saved, unsigned slot) const {
        if (slot == NO_SLOT) return;
#pragma unroll
        for (unsigned i = 0; i < SIZE; i++) place(saved, slot)[i * (COLUMNS * KEY / SIZE)] = values[i];
    }
};

// All that one head's chunk needs besides the state. The updates are `solver` times what the state's predictions miss.
struct __align__(16) Solution {
    Value solver[CHUNK][CHUNK], overlaps[CHUNK][CHUNK];
    // The decay from the chunk's start to a position, and from there to its end.
    float since_start[CHUNK], until_end[CHUNK];
    // The first of those again, but NaN from a fault on. A NaN in a product would reach the earlier positions too.
    float or_fault[CHUNK];
};

#if BF16
// A warp takes one value head of one chunk. `solutions` is [chunks, value heads].
extern "C" __global__ void __launch_bounds__(128)
    solve_chunks(const Chunk* chunks, unsigned chunk_count, Prepared inputs, Solution* __restrict__ solutions) {
    __shared__ Gate all_gates[4][CHUNK];
    __shared__ float all_weights[4][CHUNK][CHUNK];
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, head = blockIdx.y;
    if (4 * blockIdx.x + warp >= chunk_count) return;
    const Chunk& chunk = chunks[4 * blockIdx.x + warp];
    Solution& out = solutions[(size_t)(4 * blockIdx.x + warp) * inputs.value_heads + head];

    // These gates' decays count from the chunk's start. Positions past the count, and from a fault on, do nothing.
    Gate(&gates)[CHUNK] = all_gates[warp];
    if (lane < CHUNK) gates[lane] = lane < chunk.count ? inputs.whole_gate(chunk.nodes[lane], head) : Gate{};
    __syncwarp();
    float or_fault = 0.0f, decay = 0.0f;
    for (unsigned i = 0; i <= lane % CHUNK; i++) {
        or_fault += gates[i].decay;
        if (or_fault == or_fault) decay = or_fault;
    }
    const float beta = or_fault == or_fault ? gates[lane % CHUNK].beta : 0.0f;
    __syncwarp();
    if (lane < CHUNK) gates[lane] = {decay, beta};
    __syncwarp();

    // Both sides of a product may have the depth in any one order, so a lane reads 16 bytes of each of its rows at once.
    float key_overlaps[2][4] = {}, query_overlaps[2][4] = {};
#pragma unroll
    for (unsigned depth = 0; depth < KEY; depth += 32) {
        const auto read = [&](unsigned index, unsigned side) {
            return *(const Pairs*)(inputs.head(chunk.nodes[lane / 4 + 8 * side], index) + depth + lane % 4 * 8);
        };
        const Pairs keys[2] = {read(inputs.key_head(head), 0), read(inputs.key_head(head), 1)};
        const Pairs queries[2] = {read(inputs.query_head(head), 0), read(inputs.query_head(head), 1)};
#pragma unroll
        for (unsigned step = 0; step < 4; step++) {
            const unsigned side = step % 2, pair = step / 2 * 2;
            const auto add = [&](float(&sums)[4], const Pairs(&rows)[2]) {
                const unsigned a[4] = {rows[0].values[pair], rows[1].values[pair], rows[0].values[pair + 1], rows[1].values[pair + 1]};
                multiply_tiles(sums, a, keys[side].values[pair], keys[side].values[pair + 1]);
            };
            add(key_overlaps[side], keys);
            add(query_overlaps[side], queries);
        }
    }
    float(&weights)[CHUNK][CHUNK] = all_weights[warp];
#pragma unroll
    for (unsigned at = 0; at < 8; at++) {
        const unsigned i = lane / 4 + at / 2 % 2 * 8, j = at / 4 * 8 + lane % 4 * 2 + at % 2;
        const float between = j <= i ? power_of_two(gates[i].decay - gates[j].decay) : 0.0f;
        weights[i][j] = gates[i].beta * between * key_overlaps[at / 4][at % 4];
        out.overlaps[i][j] = narrow(between * query_overlaps[at / 4][at % 4]);
    }
    __syncwarp();
    if (lane >= CHUNK) return;

    // Forward substitution, with a lane for each column.
    float column[CHUNK];
#pragma unroll
    for (unsigned i = 0; i < CHUNK; i++) {
        column[i] = i == lane ? beta : 0.0f;
#pragma unroll
        for (unsigned j = 0; j < i; j++) column[i] -= weights[i][j] * column[j];
        out.solver[i][lane] = narrow(column[i]);
    }
    out.since_start[lane] = power_of_two(decay);
    out.until_end[lane] = power_of_two(gates[CHUNK - 1].decay - decay);
    out.or_fault[lane] = power_of_two(or_fault);
}

// Eight values of padding put the rows that ldmatrix reads together in different banks.
struct __align__(16) Stage {
    Value queries[CHUNK][KEY + 8], keys[CHUNK][KEY + 8], values[CHUNK][COLUMNS + 8];
    Solution solution;
    Chunk chunk;
};

template <class T>
__device__ inline void start_whole(T& to, const T& from) {
    if (threadIdx.x < sizeof(T) / 16) start_copy((Pairs*)&to + threadIdx.x, (const Pairs*)&from + threadIdx.x);
}

// Eight threads copy each position's rows.
__device__ inline void start_rows(Stage& stage, Prepared inputs, unsigned node, unsigned first_column) {
    const unsigned row = threadIdx.x / 8, first = threadIdx.x % 8 * 8, head = blockIdx.y;
    for (unsigned column = first; column < KEY; column += 64) {
        start_copy(&stage.queries[row][column], inputs.head(node, inputs.query_head(head)) + column);
        start_copy(&stage.keys[row][column], inputs.head(node, inputs.key_head(head)) + column);
    }
    start_copy(&stage.values[row][first], inputs.head(node, inputs.value_head(head)) + first_column + first);
}

// A 16x16 tile of sums, as two of mma's. A lane has rows lane / 4 and 8 on, and of every eight columns the two from
// 2 * (lane % 4).
struct Square {
    float halves[2][4];

    __device__ float& operator[](unsigned at) { return halves[at / 4][at % 4]; }
    __device__ static unsigned row(unsigned at) { return threadIdx.x % WARP / 4 + at / 2 % 2 * 8; }
    __device__ static unsigned column(unsigned at) { return at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2; }

    // `this += a * b`, where shared memory has b, or has its transpose.
    template <bool HAS_TRANSPOSE, unsigned WIDTH>
    __device__ void add_product(Square a, const Value (&rows)[CHUNK][WIDTH], unsigned first_column) {
        const unsigned lane = threadIdx.x % WARP;
        const unsigned rounded[4] = {pack_bf16(a[0], a[1]), pack_bf16(a[2], a[3]), pack_bf16(a[4], a[5]), pack_bf16(a[6], a[7])};
        unsigned b[4];
        if (HAS_TRANSPOSE)
            load_matrices<false>(b, &rows[lane / 16 * 8 + lane % 8][first_column + lane / 8 % 2 * 8]);
        else
            load_matrices<true>(b, &rows[lane % 16][first_column + lane / 16 * 8]);
        multiply_tiles(halves[0], rounded, b[0], b[1]);
        multiply_tiles(halves[1], rounded, b[2], b[3]);
    }
};

// All is transposed, so that the state stays in a warp's registers as sums. A row is then one of the warp's 16 columns
// of the state, and a column is a position or a place in a key.
DELTA_RULE {
    __shared__ Stage stages[2];
    const unsigned walk = blockIdx.x / (VALUE / COLUMNS), first_column = blockIdx.x % (VALUE / COLUMNS) * COLUMNS;
    const unsigned own_columns = threadIdx.x / WARP * 16, lane = threadIdx.x % WARP, end = walks[walk + 1];
    unsigned next_node = chunks[walks[walk]].nodes[threadIdx.x / 8];
    const auto start = [&](unsigned index) {
        start_rows(stages[index % 2], inputs, next_node, first_column);
        start_whole(stages[index % 2].solution, solutions[(size_t)index * inputs.value_heads + blockIdx.y]);
        start_whole(stages[index % 2].chunk, chunks[index]);
        next_node = chunks[min(index + 1, end - 1)].nodes[threadIdx.x / 8];
    };
    start(walks[walk]);
    State<KEY / 2> state = {};
    const auto part_of_state = [&](unsigned depth) {
        Square part;
#pragma unroll
        for (unsigned at = 0; at < 8; at++) part[at] = state.values[depth / 2 + at];
        return part;
    };

    for (unsigned index = walks[walk]; index < end; index++) {
        await_copies();
        __syncthreads();
        if (index + 1 < end) start(index + 1);
        const Stage& stage = stages[index % 2];
        const Solution& solution = stage.solution;
        state.load(saved, stage.chunk.load);

        Square missed = {}, outputs = {}, updates = {};
#pragma unroll
        for (unsigned depth = 0; depth < KEY; depth += 16) {
            missed.add_product<true>(part_of_state(depth), stage.keys, depth);
            outputs.add_product<true>(part_of_state(depth), stage.queries, depth);
        }
        unsigned values[4];
        load_matrices<true>(values, &stage.values[lane / 16 * 8 + lane % 8][own_columns + lane / 8 % 2 * 8]);
#pragma unroll
        for (unsigned at = 0; at < 8; at++) {
            missed[at] = widen(values[at / 2] >> at % 2 * 16) - solution.since_start[Square::column(at)] * missed[at];
            outputs[at] *= solution.or_fault[Square::column(at)];
        }
        updates.add_product<true>(missed, solution.solver, 0);
        outputs.add_product<true>(updates, solution.overlaps, 0);

#pragma unroll
        for (unsigned at = 0; at < 8; at++) {
            const unsigned position = Square::column(at), column = first_column + own_columns + Square::row(at);
            if (position >= stage.chunk.shared && position < stage.chunk.count && column < value_dim)
                out[((size_t)stage.chunk.nodes[position] * inputs.value_heads + blockIdx.y) * value_dim + column] = outputs[at];
            updates[at] *= solution.until_end[position];
        }
#pragma unroll
        for (unsigned depth = 0; depth < KEY; depth += 16) {
            Square part = part_of_state(depth);
#pragma unroll
            for (unsigned at = 0; at < 8; at++) part[at] *= solution.or_fault[CHUNK - 1];
            part.add_product<false>(updates, stage.keys, depth);
#pragma unroll
            for (unsigned at = 0; at < 8; at++) state.values[depth / 2 + at] = part[at];
        }
        state.save(saved, stage.chunk.save);
    }
}
#else
// Tensor cores have no f32. This is the recurrence itself, with a thread for each column, and it needs no solutions.
DELTA_RULE {
    const unsigned walk = blockIdx.x / (VALUE / COLUMNS), head = blockIdx.y;
    const unsigned column = blockIdx.x % (VALUE / COLUMNS) * COLUMNS + threadIdx.x;
    State<KEY> state = {};
    for (const Chunk* chunk = chunks + walks[walk]; chunk < chunks + walks[walk + 1]; chunk++) {
        state.load(saved, chunk->load);
        for (unsigned position = 0; position < chunk->count; position++) {
            const size_t node = chunk->nodes[position];
            const float *query = inputs.head(node, inputs.query_head(head)), *key = inputs.head(node, inputs.key_head(head));
            const Gate gate = inputs.whole_gate(node, head);
            const float decay = exp2f(gate.decay);
            float predicted = 0.0f, output = 0.0f;
#pragma unroll
            for (unsigned k = 0; k < KEY; k++) predicted += key[k] * state.values[k];
            const float update = gate.beta * (inputs.head(node, inputs.value_head(head))[column] - decay * predicted);
            // The key is read again, since the registers have no room for it beside the state.
            __syncwarp();
#pragma unroll
            for (unsigned k = 0; k < KEY; k++) {
                state.values[k] = decay * state.values[k] + key[k] * update;
                output += query[k] * state.values[k];
            }
            if (position >= chunk->shared && column < value_dim) out[(node * inputs.value_heads + head) * value_dim + column] = output;
        }
        state.save(saved, chunk->save);
    }
}
#endif
