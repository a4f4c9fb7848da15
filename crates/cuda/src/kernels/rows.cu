
// Kernels in which a block goes along one row. Tables are dense, [blocks, width], unless a comment says otherwise.
// A null `norm` leaves the values as they are.

template <unsigned N, class T>
__device__ inline void norm_row(const float* table, unsigned width, const NormParameters* norm, T* __restrict__ out) {
    const NormedRow<N, float> row(own_row(table, width), width, norm);
    row.each_run([=](Run<N> run, unsigned i) { store(run, own_row(out, width) + i); });
}

extern "C" __global__ void norm_rows(const float* table, unsigned width, const NormParameters* norm,
                                     Value* __restrict__ out) {
    IN_RUNS(norm_row, table, width, norm, out);
}

extern "C" __global__ void norm_rows_wide(const float* table, unsigned width, const NormParameters* norm,
                                          float* __restrict__ out) {
    IN_RUNS(norm_row, table, width, norm, out);
}

template <unsigned N>
__device__ inline void norm_head(const float* head, unsigned width, const NormParameters* parameters,
                                 float* __restrict__ out) {
    const auto run_at = [=](unsigned i) { return load<N>(head + i); };
    const auto each_run = [=](auto visit) { RunOfLanes<16>::each_run<N>(width, run_at, visit); };
    const Norm<N> norm(parameters, RunOfLanes<16>(), each_run);
    each_run([=](Run<N> run, unsigned i) { store(norm(run, i), out + i); });
}

// These `count` rows are too short for a block, so 16 lanes take each. Those past the end repeat the last.
extern "C" __global__ void norm_heads(const float* table, unsigned count, unsigned width, const NormParameters* norm,
                                      float* __restrict__ out) {
    const size_t start = (size_t)min(blockIdx.x * (blockDim.x / 16) + threadIdx.x / 16, count - 1) * width;
    IN_RUNS(norm_head, table + start, width, norm, out + start);
}

template <unsigned N>
__device__ inline void add_normed_row(const float* table, unsigned width, const NormParameters* norm, float scale,
                                      float* out) {
    const NormedRow<N, float> row(own_row(table, width), width, norm);
    row.each_run([=](Run<N> run, unsigned i) { add(run, scale, own_row(out, width) + i); });
}

extern "C" __global__ void add_normed_rows(const float* table, unsigned width, const NormParameters* norm, float scale,
                                           float* __restrict__ out) {
    IN_RUNS(add_normed_row, table, width, norm, scale, out);
}

// `out = scale * row`, or `out += scale * row`.
template <unsigned N, class T>
__device__ inline void put_row(const T* row, unsigned width, float scale, bool is_added, float* out) {
    EACH_RUN(i) {
        Run<N> run = load<N>(row + i);
        EACH_VALUE(j) run[j] *= scale;
        is_added ? add(run, 1.0f, out + i) : store(run, out + i);
    }
}

extern "C" __global__ void add_bias(float* table, unsigned width, const float* __restrict__ bias, float scale) {
    IN_RUNS(put_row, bias, width, scale, true, own_row(table, width));
}

extern "C" __global__ void scale_rows(float* table, unsigned width, float factor) {
    IN_RUNS(put_row, own_row(table, width), width, factor, false, own_row(table, width));
}

// In this and the next, `rows` has a row of `table` for each block.
extern "C" __global__ void look_up_rows(const void* table, unsigned width, unsigned is_bf16, const unsigned* rows,
                                        float scale, unsigned is_added, float* __restrict__ out) {
    const size_t start = (size_t)rows[blockIdx.x] * width;
    if (is_bf16)
        IN_RUNS(put_row, (const unsigned short*)table + start, width, scale, is_added, own_row(out, width));
    else
        IN_RUNS(put_row, (const float*)table + start, width, scale, is_added, own_row(out, width));
}

template <class Piece>
__device__ inline void gather_row(const Piece* __restrict__ table, unsigned width, const unsigned* rows,
                                  Piece* __restrict__ out) {
    const Piece* row = table + (size_t)rows[blockIdx.x] * width;
#pragma unroll 4
    EACH_COLUMN(i) own_row(out, width)[i] = row[i];
}

// The rows may be of any type, and have an even number of bytes. `scales` has one for each row of `table`, or is null.
extern "C" __global__ void gather_rows(const void* table, unsigned bytes, const float* scales, const unsigned* rows,
                                       void* __restrict__ out, float* __restrict__ out_scales) {
    if (bytes % sizeof(Pairs))
        gather_row((const unsigned short*)table, bytes / 2, rows, (unsigned short*)out);
    else
        gather_row((const Pairs*)table, bytes / sizeof(Pairs), rows, (Pairs*)out);
    if (scales && threadIdx.x == 0) out_scales[blockIdx.x] = scales[rows[blockIdx.x]];
}

extern "C" __global__ void zero_rows(float* table, unsigned width) { EACH_COLUMN(i) own_row(table, width)[i] = 0.0f; }

template <unsigned N, class T>
__device__ inline void finish_row(T* sums, unsigned width, Finish finish) {
    EACH_RUN(i) store(load_finished<N>(sums, i, finish), sums + i);
}

extern "C" __global__ void finish_sums(Value* sums, unsigned width, Finish finish) {
    IN_RUNS(finish_row, own_row(sums, width), width, finish);
}

extern "C" __global__ void finish_wide_sums(float* sums, unsigned width, Finish finish) {
    IN_RUNS(finish_row, own_row(sums, width), width, finish);
}

template <unsigned N>
__device__ inline void add_row(const Value* sums, unsigned width, Finish finish, float scale, float* residual) {
    EACH_RUN(i) add(load_finished<N>(sums, i, finish), scale, residual + i);
}

extern "C" __global__ void add_sums(const Value* __restrict__ sums, unsigned width, Finish finish, float scale,
                                    float* __restrict__ residual) {
    IN_RUNS(add_row, own_row(sums, width), width, finish, scale, own_row(residual, width));
}

template <unsigned N>
__device__ inline void activate_row(const Value* __restrict__ sums, unsigned width, bool is_gated, Finish finish,
                                    Activation activation, Value* __restrict__ out) {
    EACH_RUN(i) {
        Run<N> run = load_finished<N>(sums, i, finish);
        if (is_gated) {
            Run<N> ups = load_finished<N>(sums, width + i, finish);
            EACH_VALUE(j) run[j] = activation(run[j], ups[j]);
        } else {
            EACH_VALUE(j) run[j] = activation(run[j]);
        }
        store(run, out + i);
    }
}

// Where `is_gated`, a row of `sums` is twice as wide: the gate, then the values.
extern "C" __global__ void activate(const Value* __restrict__ sums, unsigned width, unsigned is_gated, Finish finish,
                                    Activation activation, Value* __restrict__ out) {
    IN_RUNS(activate_row, own_row(sums, width * (1 + is_gated)), width, is_gated, finish, activation,
            own_row(out, width));
}

template <unsigned N>
__device__ inline void gate_row(Value* sums, unsigned width, Finish finish, Activation activation, const void* values,
                                bool are_wide) {
    EACH_RUN(i) {
        Run<N> run = load_finished<N>(sums, i, finish);
        Run<N> gated = are_wide ? load<N>(own_row((const float*)values, width) + i)
                                : load<N>(own_row((const Value*)values, width) + i);
        EACH_VALUE(j) run[j] = activation(run[j], gated[j]);
        store(run, sums + i);
    }
}

// The sums become their activation times the values, which are f32 if `are_wide`.
extern "C" __global__ void gate_values(Value* __restrict__ sums, unsigned width, Finish finish, Activation activation,
                                       const void* __restrict__ values, unsigned are_wide) {
    IN_RUNS(gate_row, own_row(sums, width), width, finish, activation, values, are_wide);
}

// A float of a sign, an exponent and a mantissa, in the low bits of `code`.
template <unsigned EXPONENT_BITS, unsigned MANTISSA_BITS>
__device__ inline float small_float(unsigned code) {
    constexpr unsigned SIZE_BITS = EXPONENT_BITS + MANTISSA_BITS, BIAS = (1 << (EXPONENT_BITS - 1)) - 1;
    const unsigned bits = (code >> SIZE_BITS) << 31 | (code & ((1 << SIZE_BITS) - 1)) << (23 - MANTISSA_BITS);
    return __uint_as_float(bits) * __uint_as_float((254 - BIAS) << 23);
}

// BYTES of them, read at once.
template <unsigned BYTES>
struct __align__(BYTES) Codes {
    unsigned char bytes[BYTES];
};

template <unsigned N>
__device__ inline void widen_fp8_row(const unsigned char* codes, unsigned width, const float* scales, unsigned group,
                                     Value* __restrict__ out) {
    EACH_RUN(i) {
        const Codes<N> own = *(const Codes<N>*)(codes + i);
        const float scale = scales[i / group];
        Run<N> run;
        EACH_VALUE(j) {
            const bool is_nan = (own.bytes[j] & 0x7f) == 0x7f;
            run[j] = is_nan ? __uint_as_float(0x7fc00000) : small_float<4, 3>(own.bytes[j]) * scale;
        }
        store(run, out + i);
    }
}

// Each row has an f32 scale for each `group` codes, the last of which may be short.
extern "C" __global__ void widen_fp8(const unsigned char* codes, unsigned width, const float* scales, unsigned group,
                                     Value* __restrict__ out) {
    const float* row_scales = own_row(scales, (width + group - 1) / group);
    IN_RUNS_OF(width | group, widen_fp8_row, own_row(codes, width), width, row_scales, group, own_row(out, width));
}

template <unsigned N>
__device__ inline void widen_mxfp4_row(const unsigned char* codes, unsigned width, const unsigned char* exponents,
                                       unsigned group, Value* __restrict__ out) {
    EACH_RUN(i) {
        const auto own = *(const Codes<(N + 1) / 2>*)(codes + i / 2);
        const unsigned exponent = exponents[i / group];
        const float scale = __uint_as_float(exponent ? exponent << 23 : 1 << 22);
        Run<N> run;
        EACH_VALUE(j) run[j] = small_float<2, 1>(own.bytes[j / 2] >> (i + j) % 2 * 4) * scale;
        store(run, out + i);
    }
}

// Each row has a byte for each two codes, and an exponent for each `group`.
extern "C" __global__ void widen_mxfp4(const unsigned char* codes, unsigned width, const unsigned char* exponents,
                                       unsigned group, Value* __restrict__ out) {
    const unsigned char* row_exponents = own_row(exponents, (width + group - 1) / group);
    IN_RUNS_OF(width | group, widen_mxfp4_row, own_row(codes, (width + 1) / 2), width, row_exponents, group,
               own_row(out, width));
}
