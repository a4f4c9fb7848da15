// What the kernels share. It is compiled with BF16, 1 or 0.

constexpr unsigned WARP = 32, ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;
// A running maximum starts finite, so that a masked score less the maximum is never NaN.
[[maybe_unused]] constexpr float LOWEST = -1e30f;

// A build for the host, which the tests run, brings its own forms of the GPU's instructions.
#ifdef __CUDACC__
__device__ inline unsigned pack_bf16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Both are within two units of the last place. exp2f and a division take several instructions more, for subnormals.
__device__ inline float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

__device__ inline float reciprocal(float value) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
    return inverse;
}

__device__ inline unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Starts a copy of 16 bytes, which has arrived once this thread has called await_copies.
__device__ inline void start_copy(void* shared, const void* global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8x8 matrices. Lanes 8i to 8i + 7 name the rows of matrix i.
template <bool TRANSPOSED>
__device__ inline void load_matrices(unsigned (&to)[4], const void* row) {
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row))
                     : "memory");
}

// sums (16x8) += a (16x16) * b (16x8), on the tensor cores.
__device__ inline void multiply_tiles(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

// What matrix products take in.
#if BF16
typedef unsigned short Value;
__device__ inline Value narrow(float value) { return (Value)pack_bf16(value, 0.0f); }
__device__ inline float widen(Value value) { return __uint_as_float((unsigned)value << 16); }
#else
typedef float Value;
__device__ inline Value narrow(float value) { return value; }
__device__ inline float widen(Value value) { return value; }
#endif

struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines the values of each run of LANES lanes, and gives each of them the result.
template <unsigned LANES, class Combine>
__device__ inline float across_lanes(float value, Combine combine) {
#pragma unroll
    for (unsigned step = LANES / 2; step > 0; step /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

template <class Combine>
__device__ inline float across_block(float value, Combine combine) {
    __shared__ float of_warp[32];
    value = across_lanes<WARP>(value, combine);
    __syncthreads();  // An earlier call may still be reading.
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) value = combine(value, of_warp[warp]);
    return value;
}

// A cap of 0 is none.
__device__ inline float soft_cap(float value, float cap) { return cap > 0.0f ? cap * tanhf(value / cap) : value; }

// What turns a product's raw sums into its outputs. The scales are null unless it is in FP8, and the bias may be too.
struct Finish {
    const float *row_scales, *column_scales, *bias;
};

__device__ inline float sigmoid(float x) { return reciprocal(1.0f + power_of_two(-LOG2_E * x)); }

// Not fminf and fmaxf, which would clamp a NaN out of sight.
__device__ inline float clamp(float value, float limit) { return value > limit ? limit : value < -limit ? -limit : value; }

struct Activation {
    enum Kind : unsigned { SILU, GELU, GELU_TANH, RELU, SIGMOID, CLAMPED_SWIGLU } kind;
    float alpha, limit;

    __device__ float operator()(float x) const {
        switch (kind) {
            case SILU: return x * sigmoid(x);
            case GELU: return 0.5f * x * (1.0f + erff(0.70710678f * x));
            case GELU_TANH: return x * sigmoid(1.5957691f * (x + 0.044715f * x * x * x));
            case RELU: return x < 0.0f ? 0.0f : x;
            case SIGMOID: return sigmoid(x);
            default: return x > limit ? limit * sigmoid(alpha * limit) : x * sigmoid(alpha * x);
        }
    }

    __device__ float operator()(float gate, float up) const {
        return (*this)(gate) * (kind == CLAMPED_SWIGLU ? clamp(up, limit) + 1.0f : up);
    }

    // Gives `work` a copy whose kind the compiler knows, so that a long unrolled loop has no branch in it.
    template <class Work>
    __device__ void with_known_kind(Work work) const {
        switch (kind) {
            case SILU: return work(Activation{SILU});
            case GELU: return work(Activation{GELU});
            case GELU_TANH: return work(Activation{GELU_TANH});
            case RELU: return work(Activation{RELU});
            case SIGMOID: return work(Activation{SIGMOID});
            default: return work(Activation{CLAMPED_SWIGLU, alpha, limit});
        }
    }
};

// A candidate of a choice. Among equal scores, the lower index is the better.
struct Candidate {
    float score, index;

    __device__ bool beats(Candidate other) const {
        return score > other.score || (score == other.score && index < other.index);
    }
};

// The best of the candidates of some threads. `largest` gives each of them the largest of their values.
template <class Largest>
__device__ inline Candidate best_of_all(Candidate own, Largest largest) {
    const float score = largest(own.score);
    return {score, -largest(own.score == score ? -own.index : __uint_as_float(0xff800000))};
}
