
// Products that end in more than cuBLASLt has a call for, and those of all experts at once.
// It is compiled with FP8, 1 or 0.
//
// A block stays on its multiprocessor, and takes one tile of the output after another. The two blocks of a cluster take
// the same columns of neighbouring rows, so each copies half of the weights for both.

constexpr unsigned STAGES = 4, CLUSTER = 2;
constexpr unsigned TILE_ROWS = CONSUMERS * CONSUMER_ROWS, STRIPE_ROWS = CLUSTER * TILE_ROWS;
// A tile has two halves of this many outputs. In a gated matrix, one has the gates and the other their values.
constexpr unsigned HALF = 128;
// The tiles that run at one time lie in a band of this many stripes, whose inputs stay in the cache.
constexpr unsigned BAND = 8;

struct Shared {
    Panel<CONSUMER_ROWS> inputs[STAGES][CONSUMERS];
    Panel<HALF> weights[STAGES][2];
    Ring<STAGES> ring;
};

// The scales are null unless it is in FP8, and the bias may be too.
struct Matrix {
    TensorMap weights;
    const float *scales, *bias;
};

// The rows that a cluster takes at once, and the matrix that they are multiplied by.
struct Stripe {
    unsigned first_row, end_row, matrix;
};

// One block cuts each expert's slots into stripes, and counts them.
extern "C" __global__ void cut_stripes(const unsigned* __restrict__ starts, unsigned experts, Stripe* __restrict__ stripes,
                                       unsigned* __restrict__ count) {
    for (unsigned expert = threadIdx.x; expert < experts; expert += blockDim.x) {
        unsigned next = 0;
        for (unsigned other = 0; other < expert; other++)
            next += (starts[other + 1] - starts[other] + STRIPE_ROWS - 1) / STRIPE_ROWS;
        for (unsigned row = starts[expert]; row < starts[expert + 1]; row += STRIPE_ROWS)
            stripes[next++] = {row, starts[expert + 1], expert};
        if (expert == experts - 1) *count = next;
    }
}

// What becomes of the outputs: they are stored in bf16, or gated and then stored, or added to an f32 table.
enum Ending : unsigned { STORE, GATE, ADD };

struct Tile {
    const Matrix* matrix;
    unsigned first_row, end_row, first_column;
};

struct Product {
    const Matrix* matrices;
    const Stripe* stripes;  // Null where all rows have one matrix.
    unsigned stripe_count, rows, depth, width;
    Ending ending;

    __device__ unsigned tile_width() const { return ending == GATE ? HALF : 2 * HALF; }
    // How far the second half's outputs lie from the first's.
    __device__ unsigned half_stride() const { return ending == GATE ? width : HALF; }
    __device__ unsigned tiles_per_stripe() const { return (width + tile_width() - 1) / tile_width(); }

    __device__ Tile tile(unsigned index) const {
        const unsigned band = index / (BAND * tiles_per_stripe()), in_band = index % (BAND * tiles_per_stripe());
        const unsigned height = min(BAND, stripe_count - band * BAND), at = band * BAND + in_band % height;
        const Stripe stripe = stripes ? stripes[at] : Stripe{at * STRIPE_ROWS, rows, 0};
        return {matrices + stripe.matrix, stripe.first_row + blockIdx.x % CLUSTER * TILE_ROWS, stripe.end_row,
                in_band / height * tile_width()};
    }
};

#define EACH_TILE(index) \
    for (unsigned index = blockIdx.x / CLUSTER; index < product.stripe_count * product.tiles_per_stripe(); \
         index += gridDim.x / CLUSTER)

__device__ inline void produce(Shared& shared, Product product, const TensorMap* input) {
    const unsigned half = blockIdx.x % CLUSTER;
    const TensorMap* acquired = nullptr;
    unsigned step = 0;
    EACH_TILE(index) {
        const Tile tile = product.tile(index);
        const TensorMap* weights = &tile.matrix->weights;
        if (product.stripes && weights != acquired) acquire_map(weights);
        acquired = weights;
        for (unsigned column = 0; column < product.depth; column += PANEL_WIDTH, step++) {
            const unsigned stage = step % STAGES, output = tile.first_column + half * product.half_stride();
            Barrier& filled = shared.ring.filled[stage];
            shared.ring.await_room(step);
            announce(filled, sizeof(shared.inputs[0]) + sizeof(shared.weights[0]));
            copy_box(shared.inputs[stage], input, tile.first_row, column, filled);
            copy_box_to_both_blocks(&shared.weights[stage][half], weights, output, column, filled);
        }
    }
}

struct __align__(8) FloatPair {
    float values[2];
};

struct Consumer {
    Shared& shared;
    unsigned index, step;
    // As multiply_panels lays them out: first those of the first half.
    float sums[HALF];

    __device__ unsigned row(Tile tile, unsigned side) const {
        return tile.first_row + index * CONSUMER_ROWS + own_sums_row() + 8 * side;
    }

    // Both blocks' producers write to a stage, so both hear that it is free.
    __device__ void release(unsigned done) const {
        if (threadIdx.x % WARP < CLUSTER) arrive_in_block(shared.ring.emptied[done % STAGES], threadIdx.x % WARP);
    }

    __device__ void multiply(unsigned depth) {
        for (unsigned column = 0; column < depth; column += PANEL_WIDTH, step++) {
            shared.ring.await_tile(step);
            pin(sums);
            begin_products();
#pragma unroll
            for (unsigned i = 0; i < PANEL_WIDTH; i += 16) {
                const Value* inputs = &shared.inputs[step % STAGES][index].rows[0][i];
                const Value* weights = &shared.weights[step % STAGES][0].rows[0][i];
                if (FP8)
                    multiply_codes(sums, inputs, weights, column + i > 0);
                else
                    multiply_panels(sums, inputs, weights, column + i > 0);
            }
            commit_products();
            await_products<1>();
            if (column > 0) release(step - 1);
        }
        await_products<0>();
        pin(sums);
        release(step - 1);
    }

    // Combines each sum with its side and with its output's value in `table`. Outputs past the width are not stored.
    template <class Combine>
    __device__ void with_each_output(Product product, Tile tile, const float* table, Combine combine) {
        const unsigned outputs = product.ending == GATE ? 2 * product.width : product.width;
#pragma unroll
        for (unsigned run = 0; run < 2 * HALF / 8; run++) {
            const unsigned in_half = 8 * run % HALF + threadIdx.x % 4 * 2;
            const unsigned output = tile.first_column + 8 * run / HALF * product.half_stride() + in_half;
            const FloatPair pair = *(const FloatPair*)(table + min(output, outputs - 2));
#pragma unroll
            for (unsigned i = 0; i < 4; i++) sums[4 * run + i] = combine(sums[4 * run + i], i / 2, pair.values[i % 2]);
        }
    }

    __device__ void finish(Product product, Tile tile, const float* row_scales) {
        if (FP8) {
            const unsigned last = tile.end_row - 1;
            const float own[2] = {row_scales[min(row(tile, 0), last)], row_scales[min(row(tile, 1), last)]};
            with_each_output(product, tile, tile.matrix->scales,
                             [=](float sum, unsigned side, float scale) { return sum * own[side] * scale; });
        }
        if (tile.matrix->bias)
            with_each_output(product, tile, tile.matrix->bias, [](float sum, unsigned, float bias) { return sum + bias; });
    }

    __device__ void gate(Activation activation) {
        activation.with_known_kind([&](Activation known) {
#pragma unroll
            for (unsigned i = 0; i < HALF / 2; i++) sums[i] = known(sums[i], sums[HALF / 2 + i]);
        });
    }

    template <unsigned COLUMNS>
    __device__ void store(unsigned width, Tile tile, Value* out) const {
#pragma unroll
        for (unsigned part = 0; part < COLUMNS / 32; part++) {
            const unsigned column = tile.first_column + 32 * part + threadIdx.x % 4 * 8;
#pragma unroll
            for (unsigned side = 0; side < 2; side++) {
                const Pairs run = own_run(&sums[16 * part + 2 * side], 1.0f);
                if (row(tile, side) < tile.end_row && column < width)
                    *(Pairs*)(out + (size_t)row(tile, side) * width + column) = run;
            }
        }
    }

    __device__ void add(unsigned width, Tile tile, float scale, float* out) const {
#pragma unroll
        for (unsigned i = 0; i < HALF; i += 2) {
            const unsigned own = row(tile, i / 2 % 2), column = tile.first_column + i / 4 * 8 + threadIdx.x % 4 * 2;
            if (own < tile.end_row && column < width)
                add_pair(out + (size_t)own * width + column, scale * sums[i], scale * sums[i + 1]);
        }
    }
};

// The input is [rows, depth] in pairs of bytes, and `out` is [rows, width]. The width is a multiple of 8. Each row's
// matrix is `only`, unless there are `stripes` of `experts`. `row_scales` are those of an FP8 input.
extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(2, 1, 1)
    multiply_on_hopper(const __grid_constant__ TensorMap input, const float* row_scales, const __grid_constant__ Matrix only,
                       const Matrix* experts, const Stripe* stripes, const unsigned* stripe_count, unsigned rows,
                       unsigned depth, unsigned width, Ending ending, Activation activation, float scale, void* out) {
    Shared& shared = *(Shared*)dynamic_shared();
    const unsigned count = stripes ? *stripe_count : (rows + STRIPE_ROWS - 1) / STRIPE_ROWS;
    const Product product = {stripes ? experts : &only, stripes, count, rows, depth, width, ending};
    if (threadIdx.x == 0) shared.ring.start(1, CLUSTER * CONSUMERS * WARPGROUP / WARP);
    publish_shared();
    sync_cluster();

    const unsigned warpgroup = own_warpgroup();
    if (warpgroup == 0) {
        keep_few_registers();
        if (threadIdx.x == 0) produce(shared, product, &input);
    } else {
        take_many_registers();
        Consumer own = {shared, warpgroup - 1};
        EACH_TILE(index) {
            const Tile tile = product.tile(index);
            own.multiply(depth);
            own.finish(product, tile, row_scales);
            if (ending == GATE) {
                own.gate(activation);
                own.store<HALF>(width, tile, (Value*)out);
            } else if (ending == STORE) {
                own.store<2 * HALF>(width, tile, (Value*)out);
            } else {
                own.add(width, tile, scale, (float*)out);
            }
        }
    }
    // The other block may still arrive at this one's barriers.
    sync_cluster();
}
