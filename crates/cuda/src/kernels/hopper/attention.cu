
// Attention over a trie on Hopper, for a HEAD of 64, 128 or 256. A block stays on its multiprocessor, and takes one
// item after another. An item is a task of up to 128 queries, for one key head.

constexpr unsigned KEYS = HEAD > 128 ? 64 : 128, PANELS = HEAD / PANEL_WIDTH;
constexpr unsigned STAGES = 2;

// Lays the keys and values out as [key heads, PANELS, nodes, 64], swizzled by their position. Tiles start at multiples
// of KEYS, so any run of nodes then gets to its place in a tile by one plain copy.
//
// It also moves faults to the keys, as move_faults_to_keys does. A thread takes 8 values of each.
extern "C" __global__ void lay_out_keys(const Value* __restrict__ keys, const Value* __restrict__ values, unsigned nodes,
                                        unsigned kv_heads, const unsigned* positions, Value* __restrict__ key_panels,
                                        Value* __restrict__ value_panels) {
    const size_t first = ((size_t)blockIdx.x * blockDim.x + threadIdx.x) * 8;
    const unsigned head = min(first / HEAD, (size_t)nodes * kv_heads - 1), column = first % HEAD;
    Run<8> key = load<8>(keys + (size_t)head * HEAD + column), value = load<8>(values + (size_t)head * HEAD + column);
    float fault = 0.0f;
    for (unsigned j = 0; j < 8; j++) fault += 0.0f * value[j];
    fault = across_lanes<HEAD / 8>(fault, Sum());
    if (fault != 0.0f) {
        key[0] = fault;
        value = {};
    }
    const unsigned node = head / kv_heads, panel = head % kv_heads * PANELS + column / PANEL_WIDTH;
    const size_t at = ((size_t)panel * nodes + node) * PANEL_WIDTH + swizzled(positions[node], column);
    store(key, key_panels + at);
    store(value, value_panels + at);
}

struct Shared {
    Panel<CONSUMER_ROWS> queries[CONSUMERS][PANELS];
    Panel<KEYS> keys[STAGES][PANELS], values[STAGES][PANELS];
    Ring<STAGES> key_ring, value_ring;
};

struct __align__(16) Item {
    Task task;
    unsigned kv_head;
    // From the start of its first tile to the last key that any of its queries sees.
    Span keys;
};

// Those of one block, which has at least one.
struct Items {
    const Item *first, *end;
};

// A thread stands for one key of each tile, and copies the run of consecutive nodes that starts there, if one does.
__device__ inline void produce(Shared& shared, Items items, const unsigned* path_nodes, const Value* key_panels,
                               const Value* value_panels, unsigned nodes) {
    const unsigned lane = threadIdx.x % WARP;
    unsigned tile = 0;
    for (const Item* at = items.first; at < items.end; at++) {
        const Item item = *at;
        const unsigned* path = path_nodes + item.task.path_start;
        const Span span = item.keys;
        for (unsigned start = span.first; start <= span.last; start += KEYS, tile++) {
            const unsigned key = start + threadIdx.x, node = path[min(key, span.last)];
            const bool is_needed = key <= span.last;
            const bool is_border = __shfl_up_sync(ALL_LANES, node, 1) + 1 != node;
            const unsigned later_borders = __ballot_sync(ALL_LANES, is_border) >> lane >> 1;
            const unsigned run = later_borders ? __ffs(later_borders) : WARP - lane;
            const unsigned needed = __popc(__ballot_sync(ALL_LANES, is_needed));
            const size_t first = ((size_t)item.kv_head * PANELS * nodes + node) * PANEL_WIDTH;
            const auto fill = [&](Ring<STAGES>& ring, Panel<KEYS> (&panels)[PANELS], const Value* source) {
                Barrier& filled = ring.filled[tile % STAGES];
                ring.await_room(tile);
                __syncwarp();
                if (lane == 0) announce(filled, needed * HEAD * sizeof(Value));
                __syncwarp();
                if (!is_needed || !is_border) return;
                for (unsigned panel = 0; panel < PANELS; panel++)
                    copy_bytes(panels[panel].rows[threadIdx.x], source + first + (size_t)panel * nodes * PANEL_WIDTH,
                               run * PANEL_WIDTH * sizeof(Value), filled);
            };
            fill(shared.key_ring, shared.keys[tile % STAGES], key_panels);
            fill(shared.value_ring, shared.values[tile % STAGES], value_panels);
        }
    }
}

// The online softmax of a thread's two queries. Its maxima are those of the scores before their scale.
struct Softmax {
    Span seen[2];
    float most[2], sum[2], shrink[2];

    // Turns a tile's scores into weights. The sums so far are then too large by 1 / shrink.
    __device__ void weigh(float (&scores)[KEYS / 2], unsigned start, float scale, float cap) {
        if (cap > 0.0f) {
#pragma unroll
            for (float& score : scores) score = cap / scale * (2.0f * sigmoid(2.0f * scale / cap * score) - 1.0f);
        }
        if (start < seen[1].first || start + KEYS > seen[0].last + 1) {
#pragma unroll
            for (unsigned i = 0; i < KEYS / 2; i++) {
                const unsigned key = start + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
                if (!seen[i / 2 % 2].has(key)) scores[i] = __uint_as_float(0xff800000);
            }
        }
        const float factor = LOG2_E * scale;
#pragma unroll
        for (unsigned side = 0; side < 2; side++) {
            float raised = most[side];
#pragma unroll
            for (unsigned i = 0; i < KEYS / 4; i++) raised = fmaxf(raised, scores[i / 2 * 4 + 2 * side + i % 2]);
            raised = across_lanes<4>(raised, Max());
            shrink[side] = power_of_two(factor * (most[side] - raised));
            most[side] = raised;
            sum[side] *= shrink[side];
            const float offset = factor * raised;
#pragma unroll
            for (unsigned i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2 * 4 + 2 * side + i % 2];
                score = power_of_two(fmaf(score, factor, -offset));
                sum[side] += score;
            }
        }
    }
};

// A thread's two queries of an item. No card has room for 2^32 heads, so that number marks one past the task's end.
constexpr unsigned NO_HEAD = 0xffffffff;

struct OwnQueries {
    unsigned heads[2], positions[2];
};

// A consumer's softmax of one tile runs beside its product with the last tile's values, even where that was another
// item's. The two consumers take turns at starting their products, so that one's softmax also runs beside the other's
// products.
struct Consumer {
    Shared& shared;
    unsigned index;
    float scores[KEYS / 2], output[HEAD / 2];
    unsigned weights[KEYS / 16][4];

    // Barrier 0 is that of __syncthreads.
    __device__ void sync() const { sync_at(1 + index, WARPGROUP); }
    __device__ void await_turn() const { sync_at(3 + index, CONSUMERS * WARPGROUP); }
    __device__ void pass_turn() const { arrive_at(4 - index, CONSUMERS * WARPGROUP); }

    // The last item's scores must be finished.
    __device__ OwnQueries start_queries(Queries all, Item item, const Value* queries) {
        OwnQueries own;
        sync();
#pragma unroll
        for (unsigned side = 0; side < 2; side++) {
            const unsigned row = own_sums_row() + 8 * side, query = index * CONSUMER_ROWS + row;
            const size_t head = all.head(item.task, item.kv_head, query);
            own.heads[side] = query < item.task.count ? head : NO_HEAD;
            own.positions[side] = all.position(item.task, query);
#pragma unroll
            for (unsigned part = 0; part < HEAD / 32; part++) {
                const unsigned column = 32 * part + threadIdx.x % 4 * 8;
                Value* to = &shared.queries[index][part / 2].rows[row][swizzled(row, column)];
                start_copy(to, queries + head * HEAD + column);
            }
        }
        return own;
    }

    __device__ void await_queries() const {
        await_copies();
        publish_shared();
        sync();
    }

    __device__ void start_scores(unsigned tile) {
        pin(scores);
        begin_products();
#pragma unroll
        for (unsigned depth = 0; depth < HEAD; depth += 16) {
            const unsigned panel = depth / PANEL_WIDTH, column = depth % PANEL_WIDTH;
            multiply_panels(scores, &shared.queries[index][panel].rows[0][column],
                            &shared.keys[tile % STAGES][panel].rows[0][column], depth > 0);
        }
        commit_products();
    }

    __device__ void start_output(unsigned tile) {
        shared.value_ring.await_tile(tile);
        pin(output);
        begin_products();
#pragma unroll
        for (unsigned step = 0; step < KEYS / 16; step++)
            multiply_held(output, weights[step], shared.values[tile % STAGES][0].rows[16 * step], sizeof(Panel<KEYS>));
        commit_products();
    }

    template <unsigned LEFT, unsigned N>
    __device__ void finish(float (&sums)[N], Ring<STAGES>& ring, unsigned tile) {
        await_products<LEFT>();
        pin(sums);
        if (threadIdx.x % WARP == 0) arrive(ring.emptied[tile % STAGES]);
    }

    __device__ void round_weights() {
#pragma unroll
        for (unsigned i = 0; i < KEYS / 4; i++) weights[i / 4][i % 4] = pack_bf16(scores[2 * i], scores[2 * i + 1]);
    }

    __device__ void shrink_output(const Softmax& softmax) {
#pragma unroll
        for (unsigned i = 0; i < HEAD / 2; i++) output[i] *= softmax.shrink[i / 2 % 2];
    }

    __device__ void clear_output() {
#pragma unroll
        for (unsigned i = 0; i < HEAD / 2; i++) output[i] = 0.0f;
    }

    // `sums` are those of the softmax.
    __device__ void store_output(OwnQueries own, const float (&sums)[2], Value* out) {
#pragma unroll
        for (unsigned side = 0; side < 2; side++) {
            const float share = reciprocal(across_lanes<4>(sums[side], Sum()));
            Value* head = out + (size_t)own.heads[side] * HEAD;
#pragma unroll
            for (unsigned part = 0; part < HEAD / 32; part++) {
                const Pairs run = own_run(&output[16 * part + 2 * side], share);
                if (own.heads[side] != NO_HEAD) *(Pairs*)(head + 32 * part + threadIdx.x % 4 * 8) = run;
            }
        }
    }
};

__device__ inline Softmax start_softmax(Queries all, Task task, OwnQueries own, float scale, const float* sinks) {
    Softmax softmax;
#pragma unroll
    for (unsigned side = 0; side < 2; side++) {
        softmax.seen[side] = all.seen_from(task, own.positions[side]);
        softmax.most[side] = sinks ? sinks[own.heads[side] % all.heads] / scale : LOWEST;
        softmax.sum[side] = sinks && threadIdx.x % 4 == 0;
    }
    return softmax;
}

// One of a block's tiles of keys.
struct Place {
    const Item *item, *end;
    // Its first key, and its item's last.
    unsigned start, last_key;

    __device__ Place(const Item* item, const Item* end)
        : item(item), end(end), start(item->keys.first), last_key(item->keys.last) {}

    __device__ bool ends_item() const { return start + KEYS > last_key; }
    __device__ bool ends_all() const { return ends_item() && item + 1 == end; }
};

__device__ inline void consume(Consumer& own, Items items, Queries all, const Value* queries, Value* out, float scale,
                               float cap, const float* sinks) {
    Shared& shared = own.shared;
    if (own.index == 1) own.pass_turn();
    Place scored(items.first, items.end);
    OwnQueries current = own.start_queries(all, *scored.item, queries), upcoming = current;
    Softmax softmax = start_softmax(all, scored.item->task, current, scale, sinks);
    const auto weigh = [&](unsigned tile) {
        if (scored.ends_item() && !scored.ends_all()) upcoming = own.start_queries(all, scored.item[1], queries);
        softmax.weigh(own.scores, scored.start, scale, cap);
        // Without a branch here, the assembler moves the wait for the output to before the softmax.
        pin(own.scores);
        if (!scored.ends_all()) shared.key_ring.await_tile(tile + 1);
    };

    unsigned tile = 0;
    own.await_queries();
    shared.key_ring.await_tile(tile);
    own.start_scores(tile);
    own.finish<0>(own.scores, shared.key_ring, tile);
    weigh(tile);
    own.round_weights();
    own.clear_output();

    for (; !scored.ends_all(); tile++) {
        const bool ends_item = scored.ends_item();
        const OwnQueries weighed = current;
        const float sums[2] = {softmax.sum[0], softmax.sum[1]};
        if (ends_item) {
            scored = Place(scored.item + 1, items.end);
            current = upcoming;
            softmax = start_softmax(all, scored.item->task, current, scale, sinks);
            own.await_queries();
        } else {
            scored.start += KEYS;
        }
        own.await_turn();
        own.start_scores(tile + 1);
        own.start_output(tile);
        own.pass_turn();
        own.finish<1>(own.scores, shared.key_ring, tile + 1);
        weigh(tile + 1);
        own.finish<0>(own.output, shared.value_ring, tile);
        own.round_weights();
        if (ends_item) {
            own.store_output(weighed, sums, out);
            own.clear_output();
        } else {
            own.shrink_output(softmax);
        }
    }

    own.start_output(tile);
    own.finish<0>(own.output, shared.value_ring, tile);
    own.store_output(current, softmax.sum, out);
}

// Block x takes the items from starts[x] up to starts[x + 1]. The other arguments are as for `attend`, but for the keys
// and values, which lay_out_keys has left.
extern "C" __global__ void __launch_bounds__(384, 1)
    attend_on_hopper(const Item* all_items, const unsigned* starts, const unsigned* positions, const unsigned* path_nodes,
                     const Value* queries, const Value* key_panels, const Value* value_panels, unsigned nodes,
                     Value* __restrict__ out, unsigned heads, unsigned kv_heads, float scale, float cap, unsigned window,
                     unsigned is_causal, const float* sinks) {
    Shared& shared = *(Shared*)dynamic_shared();
    const Items items = {all_items + starts[blockIdx.x], all_items + starts[blockIdx.x + 1]};
    const Queries all = {positions, heads, kv_heads, window, is_causal != 0};
    if (threadIdx.x == 0) {
        shared.key_ring.start(KEYS / WARP, CONSUMERS * WARPGROUP / WARP);
        shared.value_ring.start(KEYS / WARP, CONSUMERS * WARPGROUP / WARP);
    }
    // A tile's rows past the last key keep what they had. Their weight is zero, so that need only be finite.
    for (unsigned i = threadIdx.x; i < sizeof(shared.values) / sizeof(Pairs); i += blockDim.x)
        ((Pairs*)shared.values)[i] = {};
    publish_shared();
    __syncthreads();

    const unsigned warpgroup = own_warpgroup();
    if (warpgroup == 0) {
        keep_few_registers();
        if (threadIdx.x < KEYS) produce(shared, items, path_nodes, key_panels, value_panels, nodes);
    } else {
        take_many_registers();
        Consumer own = {shared, warpgroup - 1};
        consume(own, items, all, queries, out, scale, cap, sinks);
    }
}
