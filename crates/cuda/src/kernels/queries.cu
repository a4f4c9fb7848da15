
// What both attention kernels know of their queries.

// Consecutive queries on one path. Query q is head q % group of its key head, in row q / group.
struct Task {
    unsigned first, count;
    unsigned path_start;  // Where `path_nodes` has the node at each position of the path.
    unsigned length;      // The path's.
};

struct Span {
    unsigned first, last;

    // The difference wraps around for a key before the first.
    __device__ bool has(unsigned key) const { return key - first <= last - first; }
};

// A layer's queries, and the keys that they see.
struct Queries {
    const unsigned* positions;
    unsigned heads, kv_heads, window;
    bool is_causal;

    // An index past the task's end stands for its last query, and is not stored.
    __device__ unsigned row(Task task, unsigned index) const {
        return (task.first + min(index, task.count - 1)) / (heads / kv_heads);
    }

    // Counted over all rows.
    __device__ size_t head(Task task, unsigned kv_head, unsigned index) const {
        const unsigned group = heads / kv_heads;
        return (size_t)row(task, index) * heads + kv_head * group + (task.first + min(index, task.count - 1)) % group;
    }

    __device__ unsigned position(Task task, unsigned index) const { return positions[row(task, index)]; }

    __device__ Span seen_from(Task task, unsigned position) const {
        const unsigned first = position < window ? 0 : position + 1 - window;
        return {first, is_causal ? position : min(position + window, task.length) - 1};
    }

    // From the start of the first tile to the last key that any of the task's queries sees.
    __device__ Span tiles(Task task, unsigned tile_keys) const {
        return {seen_from(task, position(task, 0)).first / tile_keys * tile_keys,
                seen_from(task, position(task, task.count)).last};
    }
};
