
// What the gated delta rule needs of each node. It is compiled with KEY and VALUE, the sizes of a key and of a value
// padded to multiples of 32 and 64.

constexpr unsigned NO_NODE = 0xffffffff, NODES_PER_WARP = 4;
constexpr unsigned PER_LANE = (KEY > VALUE ? KEY : VALUE) / WARP;

// `decay` is a power of two's exponent. It is NaN where an input is not finite, whose prepared values are then zeros.
// Only a value head has more than that to say.
struct __align__(8) Gate {
    float decay, beta;
};

// A node has its query heads, then its key heads, and then its value heads, in both tables.
struct Prepared {
    Value* values;
    Gate* gates;
    unsigned key_heads, value_heads;

    __device__ unsigned query_head(unsigned value_head) const { return value_head / (value_heads / key_heads); }
    __device__ unsigned key_head(unsigned value_head) const { return key_heads + query_head(value_head); }
    __device__ unsigned value_head(unsigned value_head) const { return 2 * key_heads + value_head; }

    __device__ Value* head(size_t node, unsigned index) const {
        const unsigned narrow_heads = min(index, 2 * key_heads);
        return values + node * (2 * key_heads * KEY + value_heads * VALUE) + narrow_heads * KEY + (index - narrow_heads) * VALUE;
    }

    __device__ Gate& gate(size_t node, unsigned index) const { return gates[node * value_head(value_heads) + index]; }

    // With the faults of the value head's query and key.
    __device__ Gate whole_gate(size_t node, unsigned head) const {
        const Gate own = gate(node, value_head(head));
        return {own.decay + gate(node, query_head(head)).decay + gate(node, key_head(head)).decay, own.beta};
    }
};

// Convolves and activates every head, norms the queries and keys, and works out the gates. Block y takes a head, and
// each warp of block x a few nodes.
//
// `convolution` is [taps, channels], with the latest position's first. `rates` has each head's decay rate and then each
// one's bias.
extern "C" __global__ void prepare_delta_inputs(const unsigned* parents, unsigned nodes, const float* queries,
                                                const float* keys, const float* values, const float* betas,
                                                const float* time_steps, const float* convolution, unsigned taps,
                                                Activation activation, const float* rates, unsigned key_dim,
                                                unsigned value_dim, float epsilon, Prepared out) {
    const unsigned index = blockIdx.y, lane = threadIdx.x % WARP, key_width = out.key_heads * key_dim;
    const bool is_query = index < out.key_heads, is_value = index >= 2 * out.key_heads;
    const unsigned head = is_value ? index - 2 * out.key_heads : index % out.key_heads;
    const unsigned size = is_value ? value_dim : key_dim, value_width = out.value_heads * value_dim;
    const float* table = (is_value ? values : is_query ? queries : keys) + head * size;
    const float* weights = convolution + (is_value ? 2 * key_width : is_query ? 0 : key_width) + head * size;

    const unsigned first = (blockIdx.x * blockDim.x + threadIdx.x) / WARP * NODES_PER_WARP;
    for (unsigned node = first; node < min(first + NODES_PER_WARP, nodes); node++) {
        float own[PER_LANE] = {};
#pragma unroll 4
        for (unsigned back = 0, source = node; back < taps; back++) {
            const float* row = table + (size_t)source * (is_value ? value_width : key_width);
            const float* tap = weights + back * (2 * key_width + value_width);
#pragma unroll
            for (unsigned i = 0; i < PER_LANE; i++)
                if (source != NO_NODE && i * WARP + lane < size) own[i] += tap[i * WARP + lane] * row[i * WARP + lane];
            if (source != NO_NODE) source = parents[source];
        }
        float squares = 0.0f;
#pragma unroll
        for (unsigned i = 0; i < PER_LANE; i++) {
            if (i * WARP + lane < size) own[i] = activation(own[i]);
            squares += own[i] * own[i];
        }
        squares = across_lanes<WARP>(squares, Sum());

        Gate gate = {0.0f * squares, 0.0f};
        if (is_value) {
            const size_t at = (size_t)node * out.value_heads + head;
            const float step = time_steps[at] + rates[out.value_heads + head];
            gate.beta = sigmoid(betas[at]);
            gate.decay += 0.0f * (gate.beta + step) - LOG2_E * rates[head] * (step > 20.0f ? step : log1pf(expf(step)));
        }
        if (lane == 0) out.gate(node, index) = gate;
        const float scale = is_value ? 1.0f : 1.0f / sqrtf((squares + epsilon) * (is_query ? key_dim : 1));
#pragma unroll
        for (unsigned i = 0; i < PER_LANE; i++)
            if (i * WARP < (is_value ? VALUE : KEY))
                out.head(node, index)[i * WARP + lane] = narrow(gate.decay == gate.decay ? scale * own[i] : 0.0f);
    }
}
