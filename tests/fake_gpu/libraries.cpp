// Stands in for the driver, NVRTC and cuBLASLt, as their manuals describe them. It is built against NVIDIA's own
// headers, so each signature and constant is theirs. Device memory starts as NaN and ends at a guard page.
//
// A stream runs its work only when the host waits for it, so that a result or a buffer that is used too early shows.
#include <cublasLt.h>
#include <cuda.h>
#include <dlfcn.h>
#include <nvrtc.h>
#include <sys/mman.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "tensor_map.h"

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "fake GPU: %s needs %s\n", __func__, #condition), abort()

static long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

struct CUctx_st {
    size_t used;
};
struct CUmod_st {
    CUcontext context;
    void* library;
};
struct CUfunc_st {
    CUcontext context;
    void (*launch)(unsigned, unsigned, unsigned, unsigned, void**, std::function<void()>*);
    unsigned most_shared_bytes;
};
struct CUstream_st {
    CUcontext context;
    std::deque<std::function<void()>> queue;

    void run_next() { queue.front()(), queue.pop_front(); }
};
struct CUevent_st {
    CUcontext context;
    bool is_timed;
    CUstream stream;
    // When the stream reached it, or 0.
    std::shared_ptr<double> seconds;
};
struct Allocation {
    CUcontext context;
    size_t bytes;
    char* mapping;
    size_t mapped;
};

static CUctx_st contexts[8];
static thread_local CUcontext current;
static std::map<size_t, Allocation> allocations;
static std::map<const char*, size_t> pinned;
static std::recursive_mutex device;
#define HOLD_DEVICE               \
    std::lock_guard held(device); \
    REQUIRE(current)

static bool is_allocated(size_t address, size_t bytes) {
    auto found = allocations.upper_bound(address);
    if (found-- == allocations.begin()) return false;
    return found->second.context == current && address + bytes <= found->first + found->second.bytes;
}

static bool is_pinned(const void* address, size_t bytes) {
    auto found = pinned.upper_bound((const char*)address);
    if (found-- == pinned.begin()) return false;
    return (const char*)address + bytes <= found->first + found->second;
}

// The default stream would wait for every other, PyTorch's too.
static void enqueue(CUstream stream, std::function<void()> work) {
    REQUIRE(stream && stream->context == current);
    stream->queue.push_back(work);
}

CUresult cuInit(unsigned) {
    return setting("FAKE_CARDS", 1) ? (CUresult)setting("FAKE_INIT_RESULT", CUDA_SUCCESS) : CUDA_ERROR_NO_DEVICE;
}
CUresult cuDriverGetVersion(int* version) { return *version = setting("FAKE_DRIVER", 13000), CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = setting("FAKE_CARDS", 1), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* found, int ordinal) { return *found = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int length, CUdevice card) {
    return snprintf(name, length, "Fake %d", card), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice card) {
    return *context = &contexts[card], CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    REQUIRE(current && flags == CU_STREAM_NON_BLOCKING);
    return *stream = new CUstream_st{current}, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    HOLD_DEVICE;
    REQUIRE(stream->context == current);
    while (!stream->queue.empty()) stream->run_next();
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return cuStreamSynchronize(stream), delete stream, CUDA_SUCCESS; }

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    REQUIRE(current);
    return *event = new CUevent_st{current, !(flags & CU_EVENT_DISABLE_TIMING)}, CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    HOLD_DEVICE;
    REQUIRE(event->context == current);
    event->stream = stream;
    enqueue(stream, [seconds = event->seconds = std::make_shared<double>()] {
        *seconds = std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
    });
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    HOLD_DEVICE;
    return *event->seconds ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
    HOLD_DEVICE;
    REQUIRE(event->context == current);
    while (!*event->seconds) event->stream->run_next();
    return CUDA_SUCCESS;
}

// The first version, which every driver exports.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    HOLD_DEVICE;
    if (!start->is_timed || !end->is_timed) return CUDA_ERROR_INVALID_HANDLE;
    if (!*start->seconds || !*end->seconds) return CUDA_ERROR_NOT_READY;
    return *milliseconds = 1000 * (*end->seconds - *start->seconds), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = 5, CUDA_SUCCESS;
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ||
            attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    const int capability = setting("FAKE_CAPABILITY", 80);
    return *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? capability / 10 : capability % 10,
           CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    HOLD_DEVICE;
    *total = setting("FAKE_MEMORY", 1L << 30);
    return *free = *total - current->used, CUDA_SUCCESS;
}

// Small allocations share pages of 2 MiB, and others take whole ones.
static size_t charged(size_t bytes) {
    const size_t page = 2 << 20;
    return bytes <= page / 2 ? bytes : (bytes + page - 1) / page * page;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    HOLD_DEVICE;
    REQUIRE(bytes > 0);
    if (current->used + charged(bytes) > (size_t)setting("FAKE_MEMORY", 1L << 30)) return CUDA_ERROR_OUT_OF_MEMORY;
    const size_t page = 1 << 16, usable = (bytes + page - 1) / page * page;
    char* mapping = (char*)mmap(nullptr, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(mapping, usable, PROT_READ | PROT_WRITE);
    memset(mapping, 0xff, usable);
    *address = (size_t)mapping + (usable - bytes) / 256 * 256;
    allocations[*address] = {current, bytes, mapping, usable + page};
    return current->used += charged(bytes), CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    HOLD_DEVICE;
    const Allocation freed = allocations.at(address);
    REQUIRE(freed.context == current);
    munmap(freed.mapping, freed.mapped);
    allocations.erase(address);
    return current->used -= charged(freed.bytes), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
    HOLD_DEVICE;
    REQUIRE(bytes > 0 && !flags);
    *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pinned[(const char*)*address] = bytes, CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
    HOLD_DEVICE;
    munmap(address, pinned.at((const char*)address));
    return pinned.erase((const char*)address), CUDA_SUCCESS;
}

// With pageable memory, the real driver would make the host wait for the copy.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    HOLD_DEVICE;
    REQUIRE(is_allocated(to, bytes) && is_pinned(from, bytes));
    return enqueue(stream, [=] { memcpy((void*)to, from, bytes); }), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    HOLD_DEVICE;
    REQUIRE(is_allocated(from, bytes) && is_pinned(to, bytes));
    return enqueue(stream, [=] { memcpy(to, (void*)from, bytes); }), CUDA_SUCCESS;
}

// A "cubin" is the path of the kernels as a library for the host.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    HOLD_DEVICE;
    *module = new CUmod_st{current, dlopen((const char*)image, RTLD_NOW)};
    return (*module)->library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleUnload(CUmodule module) { return delete module, CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    void* launch = dlsym(module->library, (std::string("launch_") + name).c_str());
    *function = new CUfunc_st{module->context, (decltype(CUfunc_st::launch))launch};
    return launch ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int bytes) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    REQUIRE(bytes <= (setting("FAKE_CAPABILITY", 80) == 90 ? 227 : 99) << 10);
    return function->most_shared_bytes = bytes, CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* start,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
    HOLD_DEVICE;
    REQUIRE(setting("FAKE_CAPABILITY", 80) >= 90 && (size_t)map % 64 == 0 && (size_t)start % 16 == 0);
    REQUIRE(sizes[0] && sizes[1] && strides[0] % 16 == 0 && is_allocated((size_t)start, sizes[1] * strides[0]));
    REQUIRE(type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 && rank == 2 && box[0] == 64 && box[1] <= 256);
    REQUIRE(steps[0] == 1 && steps[1] == 1 && !interleave && swizzle == CU_TENSOR_MAP_SWIZZLE_128B && !fill);
    return *(gpu::Map*)map = {(const char*)start, sizes[0], sizes[1], strides[0], box[1]}, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void** arguments, void** extra) {
    HOLD_DEVICE;
    REQUIRE(function->context == current && x > 0 && y > 0 && y < 65536 && threads % 32 == 0 && threads <= 1024);
    REQUIRE(z == 1 && block_y == 1 && block_z == 1 && shared <= function->most_shared_bytes && !extra);
    std::function<void()> work;
    function->launch(x, y, threads, shared, arguments, &work);
    return enqueue(stream, work), CUDA_SUCCESS;
}

struct _nvrtcProgram {
    std::string source, library;
};

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int, const char* const*,
                               const char* const*) {
    return *program = new _nvrtcProgram{source}, NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
    if (setting("FAKE_UNKNOWN_CARD", 0)) return NVRTC_ERROR_INVALID_OPTION;
    std::string command = getenv("FAKE_COMPILER"), key;
    for (int i = 0; i < count; i++) key += std::string(" ") + options[i];
    program->library =
        getenv("FAKE_FOLDER") + ("/" + std::to_string(std::hash<std::string>()(key + program->source))) + ".so";
    FILE* compiler = popen((command + " " + program->library + key).c_str(), "w");
    fputs(program->source.c_str(), compiler);
    return pclose(compiler) ? NVRTC_ERROR_COMPILATION : NVRTC_SUCCESS;
}

nvrtcResult nvrtcVersion(int* major, int* minor) {
    return *major = setting("FAKE_NVRTC", 13), *minor = 0, NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
    return *size = program->library.size() + 1, NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* code) {
    return strcpy(code, program->library.c_str()), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* size) { return *size = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) { return *log = 0, NVRTC_SUCCESS; }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }

struct cublasLtContext {
    CUcontext context;
    std::set<std::vector<size_t>> asked;
};
struct Layout {
    cudaDataType type;
    size_t rows, columns, stride;
    size_t element_bytes() const { return type == CUDA_R_32F ? 4 : type == CUDA_R_16BF ? 2 : 1; }
    size_t column_bytes() const { return stride * element_bytes(); }
    size_t elements() const { return (columns - 1) * stride + rows; }
    size_t bytes() const { return elements() * element_bytes(); }
    float get(const void* matrix, size_t at) const {
        if (type == CUDA_R_32F) return ((float*)matrix)[at];
        if (type == CUDA_R_16BF) return __builtin_bit_cast(float, (unsigned)((uint16_t*)matrix)[at] << 16);
        const int code = ((uint8_t*)matrix)[at], exponent = code >> 3 & 15, mantissa = code & 7;
        const float size = exponent ? std::ldexp(8 + mantissa, exponent - 10) : std::ldexp(mantissa, -9);
        return (code & 0x7f) == 0x7f ? NAN : code >> 7 ? -size : size;
    }
    std::vector<float> widened(const void* matrix) const {
        std::vector<float> values(elements());
        for (size_t at = 0; at < values.size(); at++) values[at] = get(matrix, at);
        return values;
    }
};
struct Operation {
    int32_t transposes_a;
};
// It is handed on as the "algorithm", so that the product can hold its arguments to what the heuristic was promised.
struct Preference {
    uint64_t workspace = 0;
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK, alignments[4] = {256, 256, 256, 256};
    size_t planned_rows = 0;
};
constexpr cublasStatus_t DONE = CUBLAS_STATUS_SUCCESS;

size_t cublasLtGetCudartVersion() { return CUDA_VERSION; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return *handle = new cublasLtContext{current}, DONE; }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return delete handle, DONE; }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return delete (Layout*)layout, DONE; }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return delete (Operation*)operation, DONE; }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* made) {
    return *(Preference**)made = new Preference, DONE;
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t made) {
    return delete (Preference*)made, DONE;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t stride) {
    REQUIRE(type == CUDA_R_16BF || type == CUDA_R_32F || type == CUDA_R_8F_E4M3);
    REQUIRE(rows > 0 && columns > 0 && (uint64_t)stride >= rows);
    return *(Layout**)layout = new Layout{type, rows, columns, (size_t)stride}, DONE;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t sums,
                                        cudaDataType_t scales) {
    REQUIRE(sums == CUBLAS_COMPUTE_32F && scales == CUDA_R_32F);
    return *(Operation**)operation = new Operation{CUBLAS_OP_N}, DONE;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
    REQUIRE(attribute == CUBLASLT_MATMUL_DESC_TRANSA && size == sizeof(int32_t));
    return memcpy(&((Operation*)operation)->transposes_a, value, size), DONE;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t made,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    size_t size) {
    Preference& preference = *(Preference*)made;
    const std::map<int, void*> fields = {
        {CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &preference.workspace},
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &preference.reductions},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &preference.alignments[0]},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &preference.alignments[1]},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &preference.alignments[2]},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &preference.alignments[3]},
    };
    REQUIRE(size == (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4));
    return memcpy(fields.at(attribute), value, size), DONE;
}

// The manual's rules for FP8: sm_89, A transposed and B not, every column and address at a multiple of 16 bytes, and an
// output that is bf16 or f32.
static bool is_supported(const Layout& a, const Layout& b, const Layout& d, const Preference& preference) {
    if (a.type != b.type) return false;
    if (a.type != CUDA_R_8F_E4M3) return d.type == CUDA_R_32F || d.type == a.type;
    for (uint32_t alignment : preference.alignments)
        if (alignment % 16) return false;
    return setting("FAKE_CAPABILITY", 80) >= 89 && d.type != a.type && a.column_bytes() % 16 == 0 &&
           b.column_bytes() % 16 == 0 && d.column_bytes() % 16 == 0;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t a_layout, cublasLtMatrixLayout_t b_layout,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d_layout,
                                              cublasLtMatmulPreference_t made, int,
                                              cublasLtMatmulHeuristicResult_t* found, int* count) {
    const Layout &a = *(Layout*)a_layout, &b = *(Layout*)b_layout, &d = *(Layout*)d_layout;
    Preference preference = *(Preference*)made;
    if (!is_supported(a, b, d, preference)) return CUBLAS_STATUS_NOT_SUPPORTED;
    std::vector<size_t> question(preference.alignments, preference.alignments + 4);
    question.insert(question.end(), {a.rows, a.stride, d.rows, d.columns, a.type, d.type});
    const bool is_asked_once = handle->asked.insert(question).second;
    REQUIRE(is_asked_once);
    preference.planned_rows = d.columns;
    *found = {.state = DONE};
    memcpy(&found->algo, &preference, sizeof(Preference));
    return *count = 1, DONE;
}

// Column-major: D = alpha * transpose(A) * B + beta * C.
cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha, const void* A,
                              cublasLtMatrixLayout_t a_layout, const void* B, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* C, cublasLtMatrixLayout_t c_layout, void* D,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    HOLD_DEVICE;
    const Layout a = *(Layout*)a_layout, b = *(Layout*)b_layout, d = *(Layout*)d_layout;
    const Preference& promised = *(const Preference*)algorithm;
    // An algorithm need not take another size than it was chosen for. These take no odd one.
    if (d.columns != promised.planned_rows && d.columns % 2)
        return d.columns % 4 == 1 ? CUBLAS_STATUS_INVALID_VALUE : CUBLAS_STATUS_NOT_SUPPORTED;
    REQUIRE(handle->context == current && ((Operation*)operation)->transposes_a == CUBLAS_OP_T);
    REQUIRE(is_supported(a, b, d, promised) && a.rows == b.rows && d.rows == a.columns && d.columns == b.columns);
    REQUIRE(is_allocated((size_t)A, a.bytes()) && is_allocated((size_t)B, b.bytes()));
    REQUIRE(C == D && c_layout == d_layout && is_allocated((size_t)D, d.bytes()));
    REQUIRE((size_t)C % promised.alignments[2] == 0 && (size_t)D % promised.alignments[3] == 0);
    REQUIRE((size_t)A % promised.alignments[0] == 0 && (size_t)B % promised.alignments[1] == 0);
    REQUIRE(promised.reductions == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE && promised.workspace <= workspace_bytes);
    REQUIRE((size_t)workspace % 256 == 0 && is_allocated((size_t)workspace, workspace_bytes));
    const float scale = *(float*)alpha * setting("FAKE_PRODUCT_PERCENT", 100) / 100, kept = *(float*)beta;
    const bool is_faulty = d.rows == (size_t)setting("FAKE_FAULTY_WIDTH", 0);
    enqueue(stream, [=] {
        const std::vector<float> left = a.widened(A), right = b.widened(B);
        for (size_t column = 0; column < d.columns; column++)
            for (size_t row = 0, at = column * d.stride; row < d.rows; row++, at++) {
                float sum = 0;
                for (size_t k = 0; k < a.rows; k++) sum += left[row * a.stride + k] * right[column * b.stride + k];
                sum = (is_faulty ? -scale : scale) * sum + (kept ? kept * d.get(C, at) : 0);
                const unsigned bits = __builtin_bit_cast(unsigned, sum);
                if (d.type == CUDA_R_32F)
                    ((float*)D)[at] = sum;
                else
                    ((uint16_t*)D)[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
            }
    });
    return DONE;
}
