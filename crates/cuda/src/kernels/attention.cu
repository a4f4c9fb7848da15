
// Attention over a trie, with an online softmax. A block of 128 threads takes one key head of a task of up to 64 queries.

// The products with the tables of RelativeScores. The buckets are null if there are none, and so may either of those be.
struct Relative {
    const float *of_queries, *of_keys;
    const unsigned* bucket_of_distance;  // It points at the distance 0.
    unsigned buckets;
};

// The queries, keys and values are as split_heads leaves them, and `out` is [rows, heads, head_dim].
// `sinks` has a logit for each head, or is null. A sink starts the softmax as a key whose value is zero.
#define ATTEND                                                                                                       \
    extern "C" __global__ void __launch_bounds__(128) attend(                                                        \
        const Task* tasks, const unsigned* positions, const unsigned* path_nodes, const Value* __restrict__ queries, \
        const Value* __restrict__ all_keys, const Value* __restrict__ all_values, Value* __restrict__ out,           \
        unsigned heads, unsigned kv_heads, unsigned head_dim, float scale, float cap, unsigned window,               \
        unsigned is_causal, const float* sinks, const float* of_queries, const float* of_keys,                       \
        const unsigned* bucket_of_distance, unsigned buckets)

struct Query {
    size_t head;
    unsigned position;
    Span seen;

    __device__ Query(Queries all, Task task, unsigned index)
        : head(all.head(task, blockIdx.y, index)), position(all.position(task, index)),
          seen(all.seen_from(task, position)) {}

    __device__ float first_exponent(const float* sinks, unsigned heads) const {
        return sinks ? LOG2_E * sinks[head % heads] : LOWEST;
    }

    // What the distance to a key adds to the score. It has no branch, so that the loads for many keys run at once.
    __device__ float distance_term(unsigned key, Relative relative, const unsigned* nodes, unsigned heads) const {
        key = min(key, seen.last);
        const unsigned bucket = relative.bucket_of_distance[(int)position - (int)key];
        const size_t key_head = (size_t)nodes[key] * heads + blockIdx.y;
        const float of_query = relative.of_queries ? relative.of_queries[head * relative.buckets + bucket] : 0.0f;
        return of_query + (relative.of_keys ? relative.of_keys[key_head * relative.buckets + bucket] : 0.0f);
    }

    // A score as a power of two.
    __device__ float exponent(float score, unsigned key, float scale, float cap) const {
        return seen.has(key) ? LOG2_E * soft_cap(scale * score, cap) : __uint_as_float(0xff800000);
    }
};

#if BF16
// The keys of one tile. Two tiles must fit the 48 KiB of shared memory that a block has without asking.
constexpr unsigned KEYS = HEAD > 256 ? 16 : HEAD > 128 ? 32 : 64;
// The columns of the output that the registers have room for beside the queries. A wider head takes several blocks.
constexpr unsigned COLUMNS = HEAD <= 256 ? HEAD : 128;
// Eight values of padding put the rows that ldmatrix reads together in different banks.
template <unsigned WIDTH>
using Tile = Value[KEYS][WIDTH + 8];

// Positions past `last` repeat it, so that their values, whose weight is zero, are finite.
template <unsigned WIDTH>
__device__ inline void start_tile(Tile<WIDTH>& tile, const Value* head, size_t node_stride, const unsigned* nodes,
                                  unsigned start, unsigned last) {
    for (unsigned piece = threadIdx.x; piece < KEYS * WIDTH / 8; piece += 128) {
        const unsigned key = piece / (WIDTH / 8), column = piece % (WIDTH / 8) * 8;
        start_copy(&tile[key][column], head + nodes[min(start + key, last)] * node_stride + column);
    }
}

// Each warp has 16 queries. As mma lays them out, a lane has queries lane / 4 and 8 on, and of every eight keys or
// columns the two from 2 * (lane % 4).
ATTEND {
    __shared__ __align__(16) Tile<HEAD> keys;
    __shared__ __align__(16) Tile<COLUMNS> values;
    const Task task = tasks[blockIdx.x / (HEAD / COLUMNS)];
    const unsigned first_column = blockIdx.x % (HEAD / COLUMNS) * COLUMNS;
    const unsigned lane = threadIdx.x % WARP, own = threadIdx.x / WARP * 16 + lane / 4, pair = 2 * (lane % 4);
    const Queries all = {positions, heads, kv_heads, window, is_causal != 0};
    const Query query[2] = {{all, task, own}, {all, task, own + 8}};
    const auto [first, last] = all.tiles(task, KEYS);
    const Relative relative = {of_queries, of_keys, bucket_of_distance, buckets};
    const unsigned* nodes = path_nodes + task.path_start;
    const Value *key_head = all_keys + blockIdx.y * HEAD, *value_head = all_values + blockIdx.y * HEAD + first_column;
    const size_t node_stride = kv_heads * HEAD;
    start_tile<HEAD>(keys, key_head, node_stride, nodes, first, last);

    unsigned held[HEAD / 16][4];
#pragma unroll
    for (unsigned i = 0; i < HEAD / 4; i++)
        held[i / 4][i % 4] = *(const unsigned*)(queries + query[i % 2].head * HEAD + i / 2 * 8 + pair);
    float output[COLUMNS / 8][4] = {};
    float most[2] = {query[0].first_exponent(sinks, heads), query[1].first_exponent(sinks, heads)};
    float sum[2] = {float(sinks && pair == 0), float(sinks && pair == 0)};

    for (unsigned start = first; start <= last; start += KEYS) {
        // The values arrive while the keys are multiplied, and the next keys while the values are.
        await_copies();
        __syncthreads();
        start_tile<COLUMNS>(values, value_head, node_stride, nodes, start, last);
        float scores[KEYS / 8][4] = {};
#pragma unroll
        for (unsigned i = 0; i < KEYS / 16 * (HEAD / 16); i++) {
            const unsigned key = i % (KEYS / 16), depth = i / (KEYS / 16);
            unsigned b[4];
            load_matrices<false>(b, &keys[16 * key + lane / 16 * 8 + lane % 8][16 * depth + lane / 8 % 2 * 8]);
            multiply_tiles(scores[2 * key], held[depth], b[0], b[1]);
            multiply_tiles(scores[2 * key + 1], held[depth], b[2], b[3]);
        }
        await_copies();
        __syncthreads();
        if (start + KEYS <= last) start_tile<HEAD>(keys, key_head, node_stride, nodes, start + KEYS, last);

#pragma unroll
        for (unsigned side = 0; side < 2; side++) {
            if (bucket_of_distance) {
#pragma unroll
                for (unsigned i = 0; i < KEYS / 4; i++) {
                    const unsigned key = start + i / 2 * 8 + pair + i % 2;
                    // A wide head leaves no registers for many loads, and the branch keeps them apart.
                    if (HEAD > 128 && key > query[side].seen.last) continue;
                    scores[i / 2][2 * side + i % 2] += query[side].distance_term(key, relative, nodes, heads);
                }
            }
            // Most tiles of a long text lie wholly below the diagonal, and need only their scale.
            const Span seen = query[side].seen;
            if (cap == 0.0f && seen.first <= start && start + KEYS <= seen.last + 1) {
#pragma unroll
                for (unsigned i = 0; i < KEYS / 4; i++) scores[i / 2][2 * side + i % 2] *= LOG2_E * scale;
            } else {
#pragma unroll
                for (unsigned i = 0; i < KEYS / 4; i++) {
                    float& score = scores[i / 2][2 * side + i % 2];
                    const unsigned key = start + i / 2 * 8 + pair + i % 2;
                    score = query[side].exponent(score, key, scale, cap);
                }
            }
            float raised = most[side];
#pragma unroll
            for (unsigned i = 0; i < KEYS / 4; i++) raised = fmaxf(raised, scores[i / 2][2 * side + i % 2]);
            raised = across_lanes<4>(raised, Max());
            const float shrink = power_of_two(most[side] - raised);
            most[side] = raised;
            sum[side] *= shrink;
#pragma unroll
            for (unsigned i = 0; i < COLUMNS / 4; i++) output[i / 2][2 * side + i % 2] *= shrink;
#pragma unroll
            for (unsigned i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * side + i % 2];
                score = power_of_two(score - raised);
                sum[side] += score;
            }
        }

#pragma unroll
        for (unsigned key = 0; key < KEYS / 16; key++) {
            const float (&low)[4] = scores[2 * key], (&high)[4] = scores[2 * key + 1];
            const unsigned weights[4] = {pack_bf16(low[0], low[1]), pack_bf16(low[2], low[3]),
                                         pack_bf16(high[0], high[1]), pack_bf16(high[2], high[3])};
#pragma unroll
            for (unsigned column = 0; column < COLUMNS / 16; column++) {
                unsigned b[4];
                load_matrices<true>(b, &values[16 * key + lane % 16][16 * column + lane / 16 * 8]);
                multiply_tiles(output[2 * column], weights, b[0], b[1]);
                multiply_tiles(output[2 * column + 1], weights, b[2], b[3]);
            }
        }
    }

#pragma unroll
    for (unsigned side = 0; side < 2; side++) {
        const float share = 1.0f / across_lanes<4>(sum[side], Sum());
#pragma unroll
        for (unsigned i = 0; i < COLUMNS / 4; i++) {
            const unsigned column = first_column + i / 2 * 8 + pair + i % 2;
            if (own + 8 * side < task.count && column < head_dim)
                out[query[side].head * head_dim + column] = narrow(output[i / 2][2 * side + i % 2] * share);
        }
    }
}
#else
// Tensor cores have no f32. A warp takes one query at a time: a lane for each key, and then a lane for each column.
ATTEND {
    __shared__ float weights[128];
    const Task task = tasks[blockIdx.x];
    const unsigned lane = threadIdx.x % WARP;
    const unsigned* nodes = path_nodes + task.path_start;
    const Relative relative = {of_queries, of_keys, bucket_of_distance, buckets};
    const auto head_at = [=](const Value* table, unsigned position) {
        return table + ((size_t)nodes[position] * kv_heads + blockIdx.y) * HEAD;
    };
    for (unsigned index = threadIdx.x / WARP; index < task.count; index += 128 / WARP) {
        const Query query({positions, heads, kv_heads, window, is_causal != 0}, task, index);
        float output[(HEAD + WARP - 1) / WARP] = {}, most = query.first_exponent(sinks, heads), sum = sinks && lane == 0;
        const Span seen = query.seen;
        for (unsigned start = seen.first; start <= seen.last; start += WARP) {
            const float* key = head_at(all_keys, min(start + lane, seen.last));
            float score = 0.0f;
            for (unsigned i = 0; i < HEAD; i++) score += queries[query.head * HEAD + i] * key[i];
            if (bucket_of_distance) score += query.distance_term(start + lane, relative, nodes, heads);
            score = query.exponent(score, start + lane, scale, cap);
            const float raised = fmaxf(most, across_lanes<WARP>(score, Max())), shrink = power_of_two(most - raised);
            most = raised;
            weights[threadIdx.x] = power_of_two(score - raised);
            sum = sum * shrink + weights[threadIdx.x];
            __syncwarp();
#pragma unroll
            for (unsigned i = 0; i < (HEAD + WARP - 1) / WARP; i++) {
                output[i] *= shrink;
                for (unsigned at = 0; at < WARP && start + at <= seen.last && i * WARP + lane < HEAD; at++)
                    output[i] += weights[threadIdx.x - lane + at] * head_at(all_values, start + at)[i * WARP + lane];
            }
            __syncwarp();
        }
        sum = across_lanes<WARP>(sum, Sum());
#pragma unroll
        for (unsigned i = 0; i < (HEAD + WARP - 1) / WARP; i++)
            if (i * WARP + lane < head_dim) out[query.head * head_dim + i * WARP + lane] = output[i] / sum;
    }
}
#endif
