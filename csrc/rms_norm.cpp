// RMSNorm and its gradients. Each reads a row once, where PyTorch's code makes several passes.

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace {

// With fewer numbers than this, waking the other threads takes longer than the work.
constexpr int64_t kMinParallelSize = 1 << 14;

float compute_inverse_rms(const float* x, int64_t size, float epsilon) {
    return 1 / std::sqrt(dot(x, x, size) / size + epsilon);
}

}  // namespace

extern "C" void rms_norm_float32(const float* x, const float* weight, float* y, int64_t rows,
                                 int64_t size, double epsilon, int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * size > kMinParallelSize)
    for (int64_t row = 0; row < rows; ++row) {
        const float* from = x + row * size;
        float* to = y + row * size;
        const float factor = compute_inverse_rms(from, size, epsilon);
        for (int64_t i = 0; i < size; i += kLanes) {
            const Vec normalized = load_first(from + i, size - i) * factor;
            store_first(to + i, load_first(weight + i, size - i) * normalized, size - i);
        }
    }
}

// `d_weights` has a row of zeros for each block of rows, which gets that block's sum.
extern "C" void rms_norm_backward_float32(const float* d_y, const float* x, const float* weight,
                                          float* d_x, float* d_weights, int64_t rows, int64_t size,
                                          int64_t block_rows, double epsilon, int64_t threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * size > kMinParallelSize)
    for (int64_t first = 0; first < rows; first += block_rows) {
        float* d_weight = d_weights + first / block_rows * size;
        for (int64_t row = first; row < std::min(rows, first + block_rows); ++row) {
            const int64_t start = row * size;
            const float factor = compute_inverse_rms(x + start, size, epsilon);
            Vec projection = {};
            for (int64_t i = 0; i < size; i += kLanes) {
                const int64_t count = size - i;
                const Vec normalized = load_first(x + start + i, count) * factor;
                const Vec term = load_first(d_y + start + i, count) * normalized;
                store_first(d_weight + i, load_first(d_weight + i, count) + term, count);
                projection += term * load_first(weight + i, count);
            }
            const float slope = sum_lanes(projection) / size * factor;
            for (int64_t i = 0; i < size; i += kLanes) {
                const int64_t count = size - i;
                const Vec d_out = load_first(d_y + start + i, count);
                const Vec scaled = d_out * load_first(weight + i, count);
                const Vec gradient = (scaled - load_first(x + start + i, count) * slope) * factor;
                store_first(d_x + start + i, gradient, count);
            }
        }
    }
}
