// y = x @ weight.T + bias for few rows. BLAS libraries repack the weight on every call, which costs more than the
// product does here. This reads the weight where it lies and transposes the much smaller x instead.

#include <algorithm>
#include <vector>

#include "simd.h"

namespace {

constexpr int kPanel = 6;  // weight rows at once: with two vectors of x, twelve sums stay in registers
constexpr int kTile = 2 * kLanes;
constexpr int64_t kRowsInCache = 64;

template <int kVectors>
void multiply(const float* tile, const float* panel, const char* upcoming, int64_t prefetch_stride, int64_t depth,
              float (&out)[kPanel][kTile]) {
    Vec sums[kPanel][kVectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
        __builtin_prefetch(upcoming + k * prefetch_stride, 0, 2);
#pragma GCC unroll 6
        for (int n = 0; n < kPanel; ++n)
#pragma GCC unroll 2
            for (int v = 0; v < kVectors; ++v) sums[n][v] += load(tile + k * kTile + v * kLanes) * panel[n * depth + k];
    }
#pragma GCC unroll 6
    for (int n = 0; n < kPanel; ++n)
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
            const Vec sum = sums[n][v];
            std::memcpy(out[n] + v * kLanes, &sum, sizeof sum);
        }
}

template <typename T>
void linear(const T* x, const T* weight, const T* bias, T* y, int64_t rows, int64_t width, int64_t depth, int threads) {
#pragma omp parallel num_threads(threads)
    {
        static thread_local std::vector<Vec> storage;  // of Vec, so that it is aligned
        storage.resize(std::max<size_t>(storage.size(), (kRowsInCache + kPanel) * depth / kLanes + 1));
        float* tiles = reinterpret_cast<float*>(storage.data());  // [tile, depth, row in the tile]
        float* scratch = tiles + kRowsInCache * depth;
        for (int64_t first = 0; first < rows; first += kRowsInCache) {
            const int64_t count = std::min(kRowsInCache, rows - first), tile_count = (count + kTile - 1) / kTile;
            for (int64_t m = 0; m < tile_count * kTile; ++m) {
                float* column = tiles + m / kTile * kTile * depth + m % kTile;
                for (int64_t k = 0; k < depth; ++k)
                    column[k * kTile] = m < count ? to_float(x[(first + m) * depth + k]) : 0;
            }
#pragma omp for schedule(static) nowait
            for (int64_t n = 0; n < width; n += kPanel) {
                const int64_t columns = std::min<int64_t>(kPanel, width - n);
                const float* panel = as_floats(weight + n * depth, columns * depth, scratch);
                if (columns < kPanel) {  // the last panel must not read past the weight
                    std::memmove(scratch, panel, columns * depth * sizeof(float));
                    std::fill(scratch + columns * depth, scratch + kPanel * depth, 0.0f);
                    panel = scratch;
                }
                // Each tile prefetches its share of the next panel.
                const char* next = reinterpret_cast<const char*>(weight + (n + columns) * depth);
                const int64_t stride = kPanel * sizeof(T) / tile_count;
                for (int64_t t = 0; t < tile_count; ++t) {
                    const int64_t height = std::min<int64_t>(kTile, count - t * kTile);
                    float out[kPanel][kTile];
                    const auto product = height > kLanes ? multiply<2> : multiply<1>;
                    product(tiles + t * kTile * depth, panel, next + t * stride * depth, stride, depth, out);
                    for (int64_t j = 0; j < columns; ++j) {
                        const float offset = bias ? to_float(bias[n + j]) : 0;
                        for (int64_t m = 0; m < height; ++m)
                            store(y + (first + t * kTile + m) * width + n + j, out[j][m] + offset);
                    }
                }
            }
        }
    }
}

}  // namespace

#define EXPORT(name, T)                                                                                           \
    extern "C" void name(const T* x, const T* weight, const T* bias, T* y, int64_t rows, int64_t width,           \
                         int64_t depth, int64_t threads) {                                                        \
        linear(x, weight, bias, y, rows, width, depth, threads);                                                  \
    }

EXPORT(linear_float32, float)
EXPORT(linear_bfloat16, BFloat16)
