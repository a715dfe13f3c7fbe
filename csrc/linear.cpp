// y = x @ weight.T + bias for few rows. BLAS libraries repack the weight on every call, which costs more than the
// product does here. This reads the weight where it lies and transposes the much smaller x instead.

#include <algorithm>
#include <vector>

#include "simd.h"

namespace {

// The sums of kPanel weight rows with kTile vectors of x stay in registers: 24 of 32, or 12 of 16.
constexpr int kPanel = 6, kTile = kLanes == 16 ? 4 : 2;
constexpr int kRows = 64, kRowVectors = kRows / kLanes;  // rows of x at once, so that they stay in cache
constexpr int kColumns = 48;                             // a thread's task: whole panels, and whole vectors of y

template <int kVectors>
void multiply(const Vec* tile, const float* panel, const char* upcoming, int64_t prefetch_stride, int64_t depth,
              Vec* out) {
    Vec sums[kPanel][kVectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
        __builtin_prefetch(upcoming + k * prefetch_stride, 0, 2);
#pragma GCC unroll 6
        for (int n = 0; n < kPanel; ++n)
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v) sums[n][v] += tile[k * kTile + v] * panel[n * depth + k];
    }
#pragma GCC unroll 6
    for (int n = 0; n < kPanel; ++n)
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) out[n * kRowVectors + v] = sums[n][v];
}

// Up to kLanes rows and columns of x, transposed into a tile.
template <typename T>
void pack(const T* x, int64_t rows, int64_t columns, int64_t depth, Vec* tile) {
    Vec block[kLanes], scratch;
    for (int m = 0; m < kLanes; ++m)
        block[m] = m < rows ? load(as_floats(x + m * depth, columns, kLanes, &scratch)) : Vec{};
    transpose(block);
    for (int64_t k = 0; k < columns; ++k) tile[k * kTile] = block[k];
}

// Up to kLanes rows and columns of y, from their transposed sums.
template <typename T>
void unpack(const Vec* sums, const T* bias, int64_t rows, int64_t columns, int64_t width, T* y) {
    Vec block[kLanes];
    for (int n = 0; n < kLanes; ++n)
        block[n] = n < columns ? sums[n * kRowVectors] + (bias ? to_float(bias[n]) : 0.0f) : Vec{};
    transpose(block);
    for (int64_t m = 0; m < rows; ++m) {
        const float* row = reinterpret_cast<const float*>(block + m);
        if (columns == kLanes)  // a fixed count becomes one store
            for (int n = 0; n < kLanes; ++n) store(y + m * width + n, row[n]);
        else
            for (int n = 0; n < columns; ++n) store(y + m * width + n, row[n]);
    }
}

template <typename T>
void linear(const T* x, const T* weight, const T* bias, T* y, int64_t rows, int64_t width, int64_t depth, int threads) {
    static thread_local std::vector<Vec> storage, scratch;
    storage.resize(std::max<size_t>(storage.size(), kRowVectors * depth));
    Vec* const tiles = storage.data();  // the caller's, shared by its threads: [tile, depth, vector]
    const auto up_to = [](int64_t limit, int64_t count) { return std::min(limit, count); };
#pragma omp parallel num_threads(threads)
    for (int64_t first = 0; first < rows; first += kRows) {
        scratch.resize(std::max<size_t>(scratch.size(), vectors_for(kPanel * depth)));
        const int64_t count = up_to(kRows, rows - first), vectors = vectors_for(count);
        const int64_t tile_count = (vectors + kTile - 1) / kTile, stride = kPanel * sizeof(T) / tile_count;
#pragma omp for schedule(static)
        for (int64_t k = 0; k < depth; k += kLanes)
            for (int64_t v = 0; v < vectors; ++v)
                pack(x + (first + v * kLanes) * depth + k, count - v * kLanes, up_to(kLanes, depth - k), depth,
                     tiles + (v / kTile * depth + k) * kTile + v % kTile);
#pragma omp for schedule(static)
        for (int64_t left = 0; left < width; left += kColumns) {
            const int64_t right = up_to(width, left + kColumns);
            Vec sums[kColumns * kRowVectors];
            for (int64_t n = left; n < right; n += kPanel) {
                const int64_t size = up_to(kPanel, right - n) * depth;
                const float* panel = as_floats(weight + n * depth, size, kPanel * depth, scratch.data());
                const char* next = reinterpret_cast<const char*>(weight + n * depth + size);
                for (int64_t t = 0; t < tile_count; ++t) {  // each prefetches its share of the next panel
                    constexpr decltype(&multiply<1>) kernels[] = {multiply<1>, multiply<2>, multiply<3>, multiply<4>};
                    kernels[up_to(kTile, vectors - t * kTile) - 1](tiles + t * kTile * depth, panel,
                                                                   next + t * stride * depth, stride, depth,
                                                                   sums + (n - left) * kRowVectors + t * kTile);
                }
            }
            for (int64_t v = 0; v < vectors; ++v)
                for (int64_t n = left; n < right; n += kLanes)
                    unpack(sums + (n - left) * kRowVectors + v, bias ? bias + n : nullptr,
                           up_to(kLanes, count - v * kLanes), up_to(kLanes, right - n), width,
                           y + (first + v * kLanes) * width + n);
        }
    }
}

}  // namespace

#define EXPORT(name, T)                                                                                 \
    extern "C" void name(const T* x, const T* weight, const T* bias, T* y, int64_t rows, int64_t width, \
                         int64_t depth, int64_t threads) {                                              \
        linear(x, weight, bias, y, rows, width, depth, threads);                                        \
    }

EXPORT(linear_float32, float)
EXPORT(linear_bfloat16, BFloat16)
