
// The reductions whose values go back to the host.

// Block x sums the rows that `lists` holds from lists[x] up to lists[x + 1]. Block y takes its share of the columns.
extern "C" __global__ void sum_rows(const float* table, unsigned width, const unsigned* lists, double* out) {
    const unsigned column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= width) return;
    double sum = 0.0;
    for (unsigned at = lists[blockIdx.x]; at < lists[blockIdx.x + 1]; at++)
        sum += table[(size_t)lists[at] * width + column];
    out[(size_t)blockIdx.x * width + column] = sum;
}

// A thread's largest logit, and the sum of its powers, in one pass over the row.
template <unsigned N>
__device__ inline void add_powers(const float* row, unsigned width, float scale, float cap, float& most, float& sum) {
    EACH_RUN(i) {
        Run<N> run = load<N>(row + i);
        float raised = most;
        EACH_VALUE(j) run[j] = soft_cap(scale * run[j], cap);
        EACH_VALUE(j) raised = fmaxf(raised, run[j]);
        sum *= exp2f(LOG2_E * (most - raised));
        EACH_VALUE(j) sum += exp2f(LOG2_E * (run[j] - raised));
        most = raised;
    }
}

// `picks` has a row and a token for each block, and `logits` holds the rows from `first_row` on.
extern "C" __global__ void log_probs(const float* logits, unsigned width, unsigned first_row, float scale, float cap,
                                     const unsigned* picks, double* out) {
    const float* row = logits + (size_t)(picks[2 * blockIdx.x] - first_row) * width;
    float own_most = LOWEST, sum = 0.0f;
    IN_RUNS(add_powers, row, width, scale, cap, own_most, sum);
    const float most = across_block(own_most, Max());
    sum = across_block(sum * exp2f(LOG2_E * (own_most - most)), Sum());
    if (threadIdx.x == 0)
        out[blockIdx.x] = (double)soft_cap(scale * row[picks[2 * blockIdx.x + 1]], cap) - most - log((double)sum);
}

// A row of logits, cut into a segment for each of the block's threads.
template <unsigned N>
struct Segments {
    const float* row;
    unsigned width;
    float scale, cap;

    __device__ unsigned size() const { return (width / N + blockDim.x - 1) / blockDim.x * N; }

    // The best token that comes after `taken`, in this thread's share of a segment that `threads` threads look at.
    __device__ Candidate best_after(Candidate taken, unsigned segment, unsigned threads) const {
        const float infinity = __uint_as_float(0x7f800000);
        const unsigned end = min(width, (segment + 1) * size());
        Candidate best = {-infinity, infinity};
        for (unsigned i = segment * size() + threadIdx.x % threads * N; i < end; i += threads * N) {
            Run<N> run = load<N>(row + i);
            EACH_VALUE(j) {
                const Candidate own = {soft_cap(scale * run[j], cap), (float)(i + j)};
                if (taken.beats(own) && own.beats(best)) best = own;
            }
        }
        return best;
    }
};

// Each thread holds the best token that its segment has left. When that is taken, the whole block looks for the next.
template <unsigned N>
__device__ inline void describe_row(const float* row, unsigned width, float scale, float cap, unsigned top_k,
                                    double* out) {
    const Segments<N> segments = {row, width, scale, cap};
    const auto of_warp = [](float value) { return across_lanes<WARP>(value, Max()); };
    const auto of_block = [](float value) { return across_block(value, Max()); };
    const Candidate before_all = {__uint_as_float(0x7f800000), -1.0f};
    Candidate own = {};
    for (unsigned lane = 0; lane < WARP; lane++) {
        const unsigned segment = threadIdx.x / WARP * WARP + lane;
        const Candidate best = best_of_all(segments.best_after(before_all, segment, WARP), of_warp);
        if (segment == threadIdx.x) own = best;
    }

    const float most = of_block(own.score);
    float sum = 0.0f, weighted = 0.0f;
    EACH_RUN(i) {
        Run<N> run = load<N>(row + i);
        EACH_VALUE(j) {
            const float difference = soft_cap(scale * run[j], cap) - most, power = exp2f(LOG2_E * difference);
            sum += power;
            weighted += difference * power;
        }
    }
    sum = across_block(sum, Sum());
    weighted = across_block(weighted, Sum());
    const double log_sum = log((double)sum);
    if (threadIdx.x == 0) out[0] = log_sum - weighted / sum;

    for (unsigned rank = 0; rank < top_k; rank++) {
        const Candidate taken = best_of_all(own, of_block);
        if (threadIdx.x == 0) {
            out[1 + 2 * rank] = taken.index;
            out[2 + 2 * rank] = (double)taken.score - most - log_sum;
        }
        // A row of NaN has no best token, and gives an index that is infinite.
        const unsigned segment = (unsigned)fminf(taken.index, width - 1) / segments.size();
        const Candidate next = best_of_all(segments.best_after(taken, segment, blockDim.x), of_block);
        if (segment == threadIdx.x) own = next;
    }
}

// For each row of `logits`, `out` gets the entropy, and then `top_k` pairs of a token and its log-probability.
extern "C" __global__ void describe_rows(const float* logits, unsigned width, float scale, float cap, unsigned top_k,
                                         double* out) {
    IN_RUNS(describe_row, own_row(logits, width), width, scale, cap, top_k, own_row(out, 1 + 2 * top_k));
}
