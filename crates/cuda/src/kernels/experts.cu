
// Routing rows to experts, and adding the experts' outputs.

// A block of one warp takes a row, and there are at most 32 `groups`. `choice_bias` and `expert_scales` may be null.
// `chosen` and `weights` are [blocks, top_k].
extern "C" __global__ void route(const float* logits, unsigned width, unsigned top_k, unsigned is_softmax,
                                 unsigned normalizes, unsigned groups, unsigned top_groups, const float* choice_bias,
                                 const float* expert_scales, unsigned* chosen, float* weights) {
    const float* row = logits + (size_t)blockIdx.x * width;
    const float infinity = __uint_as_float(0x7f800000);
    float most = LOWEST, total = 0.0f;
    EACH_COLUMN(i) most = fmaxf(most, row[i]);
    most = across_lanes<WARP>(most, Max());
    EACH_COLUMN(i) total += exp2f(LOG2_E * (row[i] - most));
    total = across_lanes<WARP>(total, Sum());
    const auto score = [=](unsigned i) { return is_softmax ? exp2f(LOG2_E * (row[i] - most)) / total : sigmoid(row[i]); };
    // A NaN is the lowest, so that a faulty row too gets different experts that exist.
    const auto for_choice = [=](unsigned i) { return fmaxf(score(i) + (choice_bias ? choice_bias[i] : 0.0f), LOWEST); };

    __shared__ float group_scores[WARP];
    __shared__ bool is_open[WARP];
    const unsigned size = width / groups, own_group = threadIdx.x;
    float first = LOWEST, second = LOWEST;
    if (top_groups < groups && own_group < groups)
        for (unsigned i = own_group * size; i < (own_group + 1) * size; i++) {
            second = fmaxf(second, fminf(first, for_choice(i)));
            first = fmaxf(first, for_choice(i));
        }
    group_scores[own_group] = size > 1 ? first + second : first;
    __syncwarp();
    unsigned rank = 0;
    for (unsigned group = 0; group < groups; group++)
        rank += Candidate{group_scores[group], (float)group}.beats({group_scores[own_group], (float)own_group});
    is_open[own_group] = rank < top_groups;
    __syncwarp();

    const size_t start = (size_t)blockIdx.x * top_k;
    Candidate last = {infinity, -1.0f};
    float chosen_total = 1e-20f;
    for (unsigned choice = 0; choice < top_k; choice++) {
        Candidate best = {-infinity, 0.0f};
        EACH_COLUMN(i) {
            const Candidate own = {for_choice(i), (float)i};
            if (is_open[i / size] && last.beats(own) && own.beats(best)) best = own;
        }
        last = best_of_all(best, [](float value) { return across_lanes<WARP>(value, Max()); });
        chosen_total += score((unsigned)last.index);
        if (threadIdx.x == 0) chosen[start + choice] = (unsigned)last.index;
    }
    __syncwarp();
    for (unsigned choice = threadIdx.x; choice < top_k; choice += WARP) {
        const unsigned expert = chosen[start + choice];
        const float weight = normalizes ? score(expert) / chosen_total : score(expert);
        weights[start + choice] = expert_scales ? weight * expert_scales[expert] : weight;
    }
}

// Gives the choices of expert x their slots, and writes where those start and end. `starts` has one more than there
// are blocks. Each warp goes through its share of the choices twice: to count, and then to number them.
extern "C" __global__ void sort_choices(const unsigned* __restrict__ chosen, unsigned count, unsigned top_k,
                                        unsigned* __restrict__ starts, unsigned* __restrict__ row_of_slot,
                                        unsigned* __restrict__ slot_of_choice) {
    const unsigned expert = blockIdx.x, lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const unsigned share = (count + blockDim.x - 1) / blockDim.x * WARP;
    const auto expert_of = [=](unsigned choice) { return choice < count ? chosen[choice] : ~0u; };
    unsigned lower = 0, own = 0;
#pragma unroll 8
    for (unsigned i = lane; i < share; i += WARP) {
        lower += expert_of(warp * share + i) < expert;
        own += expert_of(warp * share + i) == expert;
    }
    __shared__ unsigned lower_of_warp[WARP], own_of_warp[WARP];
    lower = __reduce_add_sync(ALL_LANES, lower);
    own = __reduce_add_sync(ALL_LANES, own);
    if (lane == 0) {
        lower_of_warp[warp] = lower;
        own_of_warp[warp] = own;
    }
    __syncthreads();

    unsigned next_slot = 0;
    for (unsigned other = 0; other < blockDim.x / WARP; other++)
        next_slot += lower_of_warp[other] + (other < warp ? own_of_warp[other] : 0);
    if (threadIdx.x == 0) starts[expert] = next_slot;
    if (threadIdx.x == 0 && expert == 0) starts[gridDim.x] = count;
#pragma unroll 8
    for (unsigned i = lane; i < share; i += WARP) {
        const unsigned choice = warp * share + i;
        const bool is_own = expert_of(choice) == expert;
        const unsigned own_lanes = __ballot_sync(ALL_LANES, is_own);
        if (is_own) {
            const unsigned slot = next_slot + __popc(own_lanes & ((1u << lane) - 1));
            row_of_slot[slot] = choice / top_k;
            slot_of_choice[choice] = slot;
        }
        next_slot += __popc(own_lanes);
    }
}

template <unsigned N>
__device__ inline void add_choices(const Value* __restrict__ outputs, unsigned width, unsigned top_k,
                                   const unsigned* slots, const float* weights, float scale, float* residual) {
    EACH_RUN(i) {
        Run<N> sum = {};
        for (unsigned choice = 0; choice < top_k; choice++) {
            Run<N> output = load<N>(outputs + (size_t)slots[choice] * width + i);
            EACH_VALUE(j) sum[j] += weights[choice] * output[j];
        }
        add(sum, scale, residual + i);
    }
}

// A block takes a row. `slots` and `weights` are [blocks, top_k], and `outputs` has a row for each slot.
extern "C" __global__ void add_experts(const Value* __restrict__ outputs, unsigned width, unsigned top_k,
                                       const unsigned* slots, const float* weights, float scale, float* residual) {
    IN_RUNS(add_choices, outputs, width, top_k, own_row(slots, top_k), own_row(weights, top_k), scale,
            own_row(residual, width));
}
