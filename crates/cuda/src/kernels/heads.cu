
// The kernels of this file and those of attention are compiled with HEAD, the head size padded to a multiple of 16.

// The lanes that share a head. Each holds 16 of its values.
constexpr unsigned HEAD_LANES = HEAD > 256 ? 32 : HEAD > 128 ? 16 : HEAD > 64 ? 8 : 4;

// A lane's values of a head. Its runs come in pairs, and RoPE turns the two of a pair with each other.
template <unsigned N>
struct HeadPart {
    static constexpr unsigned RUNS = 16 / N;

    unsigned head_dim, rotary_half;
    Run<N> runs[RUNS];

    // Counted over the first runs of all pairs. Those below `rotary_half` are turned.
    __device__ static unsigned angle(unsigned run) { return (run / 2 * HEAD_LANES + threadIdx.x % HEAD_LANES) * N; }

    __device__ unsigned column(unsigned run) const {
        return angle(run) < rotary_half ? angle(run) + run % 2 * rotary_half : 2 * angle(run) + run % 2 * N;
    }

    // It leaves out the padding.
    template <class Visit>
    __device__ void each_run(Visit visit) {
#pragma unroll
        for (unsigned run = 0; run < RUNS; run++)
            if (column(run) < head_dim) visit(runs[run], column(run));
    }

    // The padding reads the head's last run. Behind a branch, a load would wait for the one before.
    __device__ void load_from(const Value* head) {
#pragma unroll
        for (unsigned run = 0; run < RUNS; run++) runs[run] = load<N>(head + min(column(run), head_dim - N));
    }

    // Gives each pair its cosines and its sines, which lie one after the other in the table's row.
    __device__ void load_rotation(const float* row) {
#pragma unroll
        for (unsigned run = 0; run < RUNS; run++)
            if (angle(run) < rotary_half) runs[run] = load<N>(row + column(run));
    }

    __device__ void rotate(HeadPart rotation) {
#pragma unroll
        for (unsigned run = 0; run < RUNS; run += 2) {
            if (angle(run) >= rotary_half) continue;
            Run<N> low = runs[run], high = runs[run + 1], cosines = rotation.runs[run], sines = rotation.runs[run + 1];
            EACH_VALUE(j) runs[run][j] = low[j] * cosines[j] - high[j] * sines[j];
            EACH_VALUE(j) runs[run + 1][j] = high[j] * cosines[j] + low[j] * sines[j];
        }
    }

    __device__ void store_to(Value* head) const {
#pragma unroll
        for (unsigned run = 0; run < RUNS; run++)
            if (column(run) < HEAD) store(column(run) < head_dim ? runs[run] : Run<N>{}, head + column(run));
    }
};

template <unsigned N>
__device__ inline void split_row(const Value* __restrict__ sums, unsigned rows, unsigned stride, Finish finish,
                                 unsigned heads, unsigned head_dim, const NormParameters* norm, bool clips, float clip,
                                 const float* __restrict__ rope, unsigned rotary_dim, const unsigned* positions,
                                 Value* __restrict__ out) {
    const unsigned row = blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (row >= rows) return;
    sums += (size_t)row * stride;
    out += (size_t)row * heads * HEAD;
    HeadPart<N> rotation = {head_dim, rotary_dim / 2};
    rotation.load_rotation(rope + (size_t)positions[row] * rotary_dim);

    const auto finished = [=](unsigned i) { return finished_run(load<N>(sums + i), i, finish, row); };
    const bool is_across_heads = norm && norm->width != head_dim;
    const auto each_run_of_row = [=](auto visit) { RunOfLanes<WARP>::each_run<N>(heads * head_dim, finished, visit); };
    const Norm<N> across_heads(is_across_heads ? norm : nullptr, RunOfLanes<WARP>(), each_run_of_row);

    for (unsigned first_head = 0; first_head < heads; first_head += WARP / HEAD_LANES) {
        // Lanes past the last head still take part in the warp's shuffles.
        const unsigned head = first_head + threadIdx.x % WARP / HEAD_LANES, first = min(head, heads - 1) * head_dim;
        HeadPart<N> part = {head_dim, rotary_dim / 2};
        part.load_from(sums + first);
        if (finish.row_scales || finish.bias)
            part.each_run([=](Run<N>& run, unsigned i) { run = finished_run(run, first + i, finish, row); });
        if (is_across_heads) {
            part.each_run([=](Run<N>& run, unsigned i) { run = across_heads(run, first + i); });
        } else if (norm) {
            const Norm<N> of_head(norm, RunOfLanes<HEAD_LANES>(), [&](auto visit) { part.each_run(visit); });
            part.each_run([=](Run<N>& run, unsigned i) { run = of_head(run, i); });
        }
        if (clips) part.each_run([=](Run<N>& run, unsigned) { EACH_VALUE(j) run[j] = clamp(run[j], clip); });
        part.rotate(rotation);
        if (head < heads) part.store_to(out + (size_t)head * HEAD);
    }
}

// Biases, norms, clips and rotates the heads of one projection. A warp takes a row.
//
// The rows of `sums` lie `stride` apart, and `out` is [rows, heads, HEAD]. `norm` is null, or as wide as one head or as
// all. `rope` may be null where `rotary_dim` is 0.
#define SPLIT_HEADS(name, N)                                                                                         \
    extern "C" __global__ void name(const Value* sums, unsigned rows, unsigned stride, Finish finish, unsigned heads, \
                                    unsigned head_dim, const NormParameters* norm, unsigned clips, float clip,       \
                                    const float* rope, unsigned rotary_dim, const unsigned* positions, Value* out) { \
        split_row<N>(sums, rows, stride, finish, heads, head_dim, norm, clips, clip, rope, rotary_dim, positions, out); \
    }

// The first needs a `head_dim` and half a `rotary_dim` that are multiples of 8. The second takes twice the registers.
SPLIT_HEADS(split_heads, 8)
SPLIT_HEADS(split_odd_heads, 1)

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
