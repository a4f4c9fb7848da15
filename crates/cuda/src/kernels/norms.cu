
// The threads that share a row: the whole block, or a run of lanes.
struct WholeBlock {
    __device__ static unsigned own() { return threadIdx.x; }
    __device__ static unsigned count() { return blockDim.x; }
    __device__ static float total(float value) { return across_block(value, Sum()); }
};

template <unsigned LANES>
struct RunOfLanes {
    __device__ static unsigned own() { return threadIdx.x % LANES; }
    __device__ static unsigned count() { return LANES; }
    __device__ static float total(float value) { return across_lanes<LANES>(value, Sum()); }
};

// RMSNorm or LayerNorm of one row, from its `parameters`: the epsilon, whether it is centered, padding, and from
// NORM_WEIGHTS on the weights and the biases. Null parameters leave the row as it is.
constexpr unsigned NORM_WEIGHTS = 4;

template <unsigned N, class Threads>
struct Norm {
    const float* parameters;
    unsigned width;
    float mean, scale;

    // `run_at` gives the row's run from a column on. Only its first read comes from memory, and the others from the cache.
    template <class RunAt>
    __device__ Norm(const float* parameters, unsigned width, RunAt run_at)
        : parameters(parameters), width(width), mean(0.0f), scale(1.0f) {
        if (!parameters) return;
        float sum = 0.0f, squares = 0.0f;
        if (parameters[1] != 0.0f) {
            for (unsigned i = N * Threads::own(); i < width; i += N * Threads::count()) {
                Run<N> run = run_at(i);
                EACH_VALUE(j) sum += run[j];
            }
            mean = Threads::total(sum) / width;
        }
        for (unsigned i = N * Threads::own(); i < width; i += N * Threads::count()) {
            Run<N> run = run_at(i);
            EACH_VALUE(j) squares += (run[j] - mean) * (run[j] - mean);
        }
        scale = 1.0f / sqrtf(Threads::total(squares) / width + parameters[0]);
    }

    __device__ Run<N> operator()(Run<N> run, unsigned i) const {
        if (!parameters) return run;
        Run<N> weights = load<N>(parameters + NORM_WEIGHTS + i), biases = load<N>(parameters + NORM_WEIGHTS + width + i);
        EACH_VALUE(j) run[j] = (run[j] - mean) * scale * weights[j] + biases[j];
        return run;
    }
};

// A row in memory after its Norm, which the block shares.
template <unsigned N, class T>
struct NormedRow {
    const T* row;
    Norm<N, WholeBlock> norm;

    __device__ NormedRow(const T* row, unsigned width, const float* parameters)
        : row(row), norm(parameters, width, [=](unsigned i) { return load<N>(row + i); }) {}

    __device__ Run<N> operator[](unsigned i) const { return norm(load<N>(row + i), i); }
};
