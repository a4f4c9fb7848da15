
// The kernels of this file and those of attention are compiled with HEAD, the head size padded to a multiple of 16.

// The lanes that share a head.
constexpr unsigned HEAD_LANES = HEAD > 128 ? 32 : HEAD > 64 ? 16 : 8;

template <unsigned N>
__device__ inline void split_row(const Value* __restrict__ sums, Finish finish, unsigned heads, unsigned head_dim,
                                 const float* norm, unsigned norm_width, float clip, const float* __restrict__ rotation,
                                 unsigned rotary_dim, Value* __restrict__ out) {
    const auto finished = [=](unsigned column) { return load_finished<N>(sums, column, finish); };
    const bool is_across_heads = norm_width != head_dim;
    const Norm<N, WholeBlock> across_heads(is_across_heads ? norm : nullptr, norm_width, finished);
    const unsigned half = rotary_dim / 2;

    for (unsigned first_head = 0; first_head < heads; first_head += blockDim.x / HEAD_LANES) {
        // Lanes past the last head still take part in the warp's shuffles.
        const unsigned head = first_head + threadIdx.x / HEAD_LANES, first = min(head, heads - 1) * head_dim;
        const Norm<N, RunOfLanes<HEAD_LANES>> of_head(is_across_heads ? nullptr : norm, head_dim,
                                                      [=](unsigned i) { return finished(first + i); });
        const auto unrotated = [=](unsigned i) {
            Run<N> run = of_head(across_heads(finished(first + i), first + i), i);
            EACH_VALUE(j) run[j] = clamp(run[j], clip);
            return run;
        };
        for (unsigned i = threadIdx.x % HEAD_LANES * N; i < HEAD && head < heads; i += HEAD_LANES * N) {
            Run<N> run = i < head_dim ? unrotated(i) : Run<N>{};
            if (i < rotary_dim) {
                const unsigned angle = i < half ? i : i - half;
                Run<N> partners = unrotated(i < half ? i + half : angle);
                Run<N> cosines = load<N>(rotation + angle), sines = load<N>(rotation + half + angle);
                EACH_VALUE(j) run[j] = run[j] * cosines[j] + partners[j] * (i < half ? -sines[j] : sines[j]);
            }
            store(run, out + head * HEAD + i);
        }
    }
}

// Biases, norms, clips and rotates the heads of one projection. A block takes a row.
//
// The rows of `sums` lie `stride` apart, and `out` is [rows, heads, HEAD]. `norm_width` is that of one head or of all.
// `norm` may be null, and so may `rope` where `rotary_dim` is 0.
extern "C" __global__ void split_heads(const Value* __restrict__ sums, unsigned stride, Finish finish, unsigned heads,
                                       unsigned head_dim, const float* norm, unsigned norm_width, float clip,
                                       const float* __restrict__ rope, unsigned rotary_dim, const unsigned* positions,
                                       Value* __restrict__ out) {
    const float* rotation = rope + (size_t)positions[blockIdx.x] * rotary_dim;
    IN_RUNS_OF(head_dim | rotary_dim / 2, split_row, own_row(sums, stride), finish, heads, head_dim, norm, norm_width,
               clip, rotation, rotary_dim, own_row(out, heads * HEAD));
}

// A masked value has the weight 0, but 0 times NaN would still reach the queries before it, which other sequences may
// share. So a value that is not finite becomes zeros, and its key becomes NaN, which the mask does hide.
//
// `keys` and `values` are [count, HEAD], and a warp takes one of each.
extern "C" __global__ void move_faults_to_keys(unsigned count, Value* keys, Value* values) {
    const size_t index = (size_t)blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (index >= count) return;
    float fault = 0.0f;
    for (unsigned i = threadIdx.x % WARP; i < HEAD; i += WARP) fault += 0.0f * widen(values[index * HEAD + i]);
    fault = across_lanes<WARP>(fault, Sum());
    if (fault == 0.0f) return;
    for (unsigned i = threadIdx.x % WARP; i < HEAD; i += WARP) {
        keys[index * HEAD + i] = narrow(fault);
        values[index * HEAD + i] = narrow(0.0f);
    }
}
