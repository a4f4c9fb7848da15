// What the stand-in driver keeps in a CUtensorMap. Its elements are two bytes, and its box is 64 of them wide.
namespace gpu {
struct Map {
    const char* start;
    size_t width, rows, stride, box_rows;
};
}  // namespace gpu
