
// Kernels along rows are bound by memory, so a thread moves 16 bytes at a time. It takes runs of 8 values where the
// width is a multiple of that, which also aligns every row, and else single values.

#define EACH_COLUMN(i) for (unsigned i = threadIdx.x; i < width; i += blockDim.x)
#define EACH_RUN(i) for (unsigned i = N * threadIdx.x; i < width; i += N * blockDim.x)
#define EACH_VALUE(j) _Pragma("unroll") for (unsigned j = 0; j < N; j++)
// Sizes that are joined by | are a multiple of 8 if each is.
#define IN_RUNS_OF(sizes, function, ...) (sizes) % 8 ? function<1>(__VA_ARGS__) : function<8>(__VA_ARGS__)
#define IN_RUNS(function, ...) IN_RUNS_OF(width, function, __VA_ARGS__)

template <unsigned N>
struct Run {
    float values[N];

    __device__ float& operator[](unsigned j) { return values[j]; }
};

struct __align__(16) Floats {
    float values[4];
};

struct __align__(16) Pairs {
    unsigned values[4];
};

template <unsigned N>
__device__ inline Run<N> load(const float* from) {
    if constexpr (N == 1) {
        return {{*from}};
    } else {
        const Floats halves[2] = {((const Floats*)from)[0], ((const Floats*)from)[1]};
        Run<N> run;
        EACH_VALUE(j) run[j] = halves[j / 4].values[j % 4];
        return run;
    }
}

// From bf16.
template <unsigned N>
__device__ inline Run<N> load(const unsigned short* from) {
    if constexpr (N == 1) {
        return {{__uint_as_float((unsigned)*from << 16)}};
    } else {
        const Pairs pairs = *(const Pairs*)from;
        Run<N> run;
        EACH_VALUE(j) run[j] = __uint_as_float(j % 2 ? pairs.values[j / 2] & 0xffff0000 : pairs.values[j / 2] << 16);
        return run;
    }
}

template <unsigned N>
__device__ inline void store(Run<N> run, float* to) {
    if constexpr (N == 1) {
        *to = run[0];
    } else {
        ((Floats*)to)[0] = Floats{{run[0], run[1], run[2], run[3]}};
        ((Floats*)to)[1] = Floats{{run[4], run[5], run[6], run[7]}};
    }
}

template <unsigned N>
__device__ inline void store(Run<N> run, unsigned short* to) {
    if constexpr (N == 1) {
        *to = (unsigned short)pack_bf16(run[0], 0.0f);
    } else {
        *(Pairs*)to = Pairs{{pack_bf16(run[0], run[1]), pack_bf16(run[2], run[3]), pack_bf16(run[4], run[5]),
                             pack_bf16(run[6], run[7])}};
    }
}

// `to += scale * run`
template <unsigned N>
__device__ inline void add(Run<N> run, float scale, float* to) {
    Run<N> sum = load<N>(to);
    EACH_VALUE(j) sum[j] += scale * run[j];
    store(sum, to);
}

// The block's row of a dense table.
template <class T>
__device__ inline T* own_row(T* table, unsigned width) {
    return table + (size_t)blockIdx.x * width;
}

// The outputs of a product's row from `column` on, whose raw sums are `run`.
template <unsigned N>
__device__ inline Run<N> finished_run(Run<N> run, unsigned column, Finish finish, unsigned row) {
    if (finish.row_scales) {
        Run<N> scales = load<N>(finish.column_scales + column);
        EACH_VALUE(j) run[j] *= finish.row_scales[row] * scales[j];
    }
    if (finish.bias) {
        Run<N> bias = load<N>(finish.bias + column);
        EACH_VALUE(j) run[j] += bias[j];
    }
    return run;
}

// The same for the block's row.
template <unsigned N, class T>
__device__ inline Run<N> load_finished(const T* sums, unsigned column, Finish finish) {
    return finished_run(load<N>(sums + column), column, finish, blockIdx.x);
}
