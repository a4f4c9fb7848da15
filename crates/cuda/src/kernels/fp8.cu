
// Rounding rows to FP8 (E4M3), each with the scale that brings its largest value to the top of the range. A row's codes
// thus depend on no other row. The width is a multiple of 16, and `norm` may be null.

constexpr float LARGEST_FP8 = 448.0f;

#ifdef __CUDACC__
__device__ inline unsigned pack_fp8(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

struct __align__(8) Codes {
    unsigned first, second;
};

template <class T>
__device__ inline void quantize(const T* table, unsigned width, const NormParameters* norm, unsigned char* codes,
                                float* scales) {
    constexpr unsigned N = 8;
    const NormedRow<N, T> row(own_row(table, width), width, norm);
    float largest = 1e-30f;
    row.each_run([&](Run<N> run, unsigned) { EACH_VALUE(j) largest = fmaxf(largest, fabsf(run[j])); });
    largest = across_block(largest, Max());
    if (threadIdx.x == 0) scales[blockIdx.x] = largest / LARGEST_FP8;
    const float factor = LARGEST_FP8 / largest;
    row.each_run([=](Run<N> run, unsigned i) {
        EACH_VALUE(j) run[j] *= factor;
        *(Codes*)(own_row(codes, width) + i) = Codes{pack_fp8(run[0], run[1]) | pack_fp8(run[2], run[3]) << 16,
                                                     pack_fp8(run[4], run[5]) | pack_fp8(run[6], run[7]) << 16};
    });
}

extern "C" __global__ void quantize_rows(const Value* table, unsigned width, const NormParameters* norm,
                                         unsigned char* __restrict__ codes, float* __restrict__ scales) {
    quantize(table, width, norm, codes, scales);
}

extern "C" __global__ void quantize_wide_rows(const float* table, unsigned width, const NormParameters* norm,
                                              unsigned char* __restrict__ codes, float* __restrict__ scales) {
    quantize(table, width, norm, codes, scales);
}
