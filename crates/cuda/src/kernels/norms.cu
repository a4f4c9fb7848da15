
// The threads that share a row: the whole block, or a run of lanes.
struct WholeBlock {
    __device__ static float total(float value) { return across_block(value, Sum()); }
};

template <unsigned LANES>
struct RunOfLanes {
    __device__ static float total(float value) { return across_lanes<LANES>(value, Sum()); }

    // Shows `visit` this lane's runs of a row. `run_at` gives a run by its first column.
    template <unsigned N, class RunAt, class Visit>
    __device__ static void each_run(unsigned width, RunAt run_at, Visit visit) {
        for (unsigned i = threadIdx.x % LANES * N; i < width; i += LANES * N) visit(run_at(i), i);
    }
};

struct __align__(16) NormParameters {
    float epsilon;
    unsigned is_centered, has_bias, width;

    // They follow it in memory.
    __device__ const float* weights() const { return (const float*)(this + 1); }
};

// RMSNorm or LayerNorm of one row. Without parameters it leaves the row as it is.
template <unsigned N>
struct Norm {
    const float *weights = nullptr, *biases = nullptr;
    float mean = 0.0f, scale = 1.0f;

    Norm() = default;

    // `each_run` shows a function each of this thread's runs of the row, with its first column.
    template <class Threads, class EachRun>
    __device__ Norm(const NormParameters* parameters, Threads, EachRun each_run) {
        if (!parameters) return;
        const NormParameters own = *parameters;
        weights = parameters->weights();
        if (own.has_bias) biases = weights + own.width;
        const float share = reciprocal(own.width);
        float sum = 0.0f, squares = 0.0f;
        if (own.is_centered) {
            each_run([&](Run<N> run, unsigned) { EACH_VALUE(j) sum += run[j]; });
            mean = Threads::total(sum) * share;
        }
        each_run([&](Run<N> run, unsigned) { EACH_VALUE(j) squares += (run[j] - mean) * (run[j] - mean); });
        scale = rsqrtf(Threads::total(squares) * share + own.epsilon);
    }

    __device__ Run<N> operator()(Run<N> run, unsigned i) const {
        if (!weights) return run;
        Run<N> factors = load<N>(weights + i);
        EACH_VALUE(j) run[j] = (run[j] - mean) * scale * factors[j];
        if (!biases) return run;
        Run<N> terms = load<N>(biases + i);
        EACH_VALUE(j) run[j] += terms[j];
        return run;
    }
};

// A row after its Norm, which the block shares. It is gone through several times, so a thread keeps its first runs in
// registers. Any others come from the cache again.
template <unsigned N, class T>
struct NormedRow {
    static constexpr unsigned HELD = 4;

    const T* row;
    unsigned width;
    Run<N> held[HELD];
    Norm<N> norm;

    __device__ NormedRow(const T* row, unsigned width, const NormParameters* parameters) : row(row), width(width) {
#pragma unroll
        for (unsigned run = 0; run < HELD; run++) held[run] = load<N>(row + min(column(run), width - N));
        norm = Norm<N>(parameters, WholeBlock(), [&](auto visit) { each_run(visit); });
#pragma unroll
        for (unsigned run = 0; run < HELD; run++)
            if (column(run) < width) held[run] = norm(held[run], column(run));
    }

    __device__ static unsigned column(unsigned run) { return N * (run * blockDim.x + threadIdx.x); }

    template <class Visit>
    __device__ void each_run(Visit visit) const {
#pragma unroll
        for (unsigned run = 0; run < HELD; run++)
            if (column(run) < width) visit(held[run], column(run));
        for (unsigned i = column(HELD); i < width; i += N * blockDim.x) visit(norm(load<N>(row + i), i), i);
    }
};
