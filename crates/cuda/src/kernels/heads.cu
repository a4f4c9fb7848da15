
// Biases, clips, norms and rotates each head, a warp for each, and stores it where attention reads it.
//
// The projection's heads are the queries, the keys and then the values, and `sums` is [rows, count, head_dim]: `count`
// of them from `first` on. `queries` is [rows, heads, HEAD], and `keys_and_values` is [rows, 2 * kv_heads, HEAD].
// `bias` and the norms may be null.
extern "C" __global__ void split_heads(unsigned rows, unsigned first, unsigned count, unsigned heads, unsigned kv_heads,
                                       unsigned head_dim, unsigned rotary_dim, float clip,
                                       const float* __restrict__ sums, const float* __restrict__ bias,
                                       const float* query_norm, const float* key_norm, const unsigned* positions,
                                       const float* __restrict__ rotations, Value* __restrict__ queries,
                                       Value* __restrict__ keys_and_values) {
    const size_t index = (size_t)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    const unsigned lane = threadIdx.x % WARP, row = index / count, head = first + index % count;
    if (row >= rows) return;
    const bool is_query = head < heads, is_value = head >= heads + kv_heads;

    const auto raw = [=](unsigned i) {
        const float value = sums[index * head_dim + i] + (bias ? bias[head * head_dim + i] : 0.0f);
        // Not fminf and fmaxf, which would clamp a NaN out of sight.
        return value > clip ? clip : value < -clip ? -clip : value;
    };
    const float* parameters = is_query ? query_norm : is_value ? nullptr : key_norm;
    const Norm norm(parameters, head_dim, raw, lane, WARP, [](float own) { return across_lanes<WARP>(own, Sum()); });

    const unsigned half = rotary_dim / 2;
    const float* rotation = rotations + (size_t)positions[row] * rotary_dim;
    Value* out = is_query ? queries + ((size_t)row * heads + head) * HEAD
                          : keys_and_values + ((size_t)row * 2 * kv_heads + head - heads) * HEAD;
    for (unsigned i = lane; i < HEAD; i += WARP) {
        float value = i < head_dim ? norm(raw(i), i) : 0.0f;
        if (i < rotary_dim && !is_value) {
            const unsigned angle = i < half ? i : i - half, partner = i < half ? i + half : angle;
            const float sine = i < half ? -rotation[half + angle] : rotation[half + angle];
            value = value * rotation[angle] + norm(raw(partner), partner) * sine;
        }
        out[i] = narrow(value);
    }
}
