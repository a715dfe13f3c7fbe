// Softmaxes over whole rows of logits: log-probabilities, their gradient, and the sampler's weights.
// A row stays in cache, so its logits are read from memory once.

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace {

// Partial sums of this many terms keep the many small ones from being rounded away.
constexpr int64_t kSumBlock = 1024;

float find_max(const float* row, int64_t count) {
    Vec largest = Vec{} - INFINITY;
    for (int64_t i = 0; i < count; i += kLanes) {
        const Vec x = load_first(row + i, count - i, -INFINITY);
        largest = x > largest ? x : largest;
    }
    return max_lanes(largest);
}

}  // namespace

// The softmax's input is `logits * scale`, and the scale is positive.
extern "C" void logprobs_float32(const float* logits, const int64_t* targets, float* logprobs,
                                 float* entropy, float* lse, int64_t rows, int64_t vocab_size,
                                 double wide_scale, int64_t threads) {
    const float scale = wide_scale;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t row = 0; row < rows; ++row) {
        const float* x = logits + row * vocab_size;
        const float max_logit = find_max(x, vocab_size);
        double denominator = 0;
        double weighted_sum = 0;
        for (int64_t start = 0; start < vocab_size; start += kSumBlock) {
            const int64_t end = std::min(vocab_size, start + kSumBlock);
            Vec weights = {};
            Vec weighted = {};
            for (int64_t i = start; i < end; i += kLanes) {
                // This is the time to fetch the next row, since the exponential is slow.
                __builtin_prefetch(x + vocab_size + i, 0, 2);
                const Vec shifted = (load_first(x + i, end - i, -INFINITY) - max_logit) * scale;
                const Vec weight = exp_of_negative(shifted);
                weights += weight;
                weighted += weight > 0 ? weight * shifted : Vec{};
            }
            denominator += sum_lanes(weights);
            weighted_sum += sum_lanes(weighted);
        }
        const double log_denominator = std::log(denominator);
        const float logprob = (x[targets[row]] - max_logit) * scale - log_denominator;
        logprobs[row] = std::max(logprob, -1e30f);
        entropy[row] = log_denominator - weighted_sum / denominator;
        lse[row] = max_logit * wide_scale + log_denominator;
    }
}

// Overwrites the logits with their gradient.
extern "C" void logprobs_backward_float32(float* logits, const int64_t* targets,
                                          const float* entropy, const float* lse,
                                          const float* d_logprobs, const float* d_entropy,
                                          int64_t rows, int64_t vocab_size, double wide_scale,
                                          int64_t threads) {
    const float scale = wide_scale;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t row = 0; row < rows; ++row) {
        float* x = logits + row * vocab_size;
        const float row_lse = lse[row];
        const float slope = -d_entropy[row] * scale;
        const float offset = slope * entropy[row] - d_logprobs[row] * scale;
        for (int64_t i = 0; i < vocab_size; i += kLanes) {
            Vec logprobs = load_first(x + i, vocab_size - i, -INFINITY) * scale - row_lse;
            logprobs = logprobs < -1e4f ? Vec{} - 1e4f : logprobs;
            const Vec gradient = exp_of_negative(logprobs) * (slope * logprobs + offset);
            store_first(x + i, gradient, vocab_size - i);
        }
        x[targets[row]] += d_logprobs[row] * scale;
    }
}

// `compute_weights_torch` in kernels/sampler.py describes the results.
extern "C" void sampler_weights_float32(const float* logits, const float* temperature,
                                        float* weights, float* block_weights, float* max_logits,
                                        int64_t rows, int64_t vocab_size, int64_t block_size,
                                        int64_t threads) {
    const int64_t blocks = divide_up(vocab_size, block_size);
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t row = 0; row < rows; ++row) {
        const float* x = logits + row * vocab_size;
        float* row_weights = weights + row * blocks * block_size;
        const float max_logit = find_max(x, vocab_size);
        const float row_temperature = temperature[row];
        max_logits[row] = max_logit / row_temperature;
        for (int64_t block = 0; block < blocks; ++block) {
            const int64_t end = (block + 1) * block_size;
            Vec sum = {};
            for (int64_t i = block * block_size; i < end; i += kLanes) {
                __builtin_prefetch(x + vocab_size + i, 0, 2);
                const Vec logit = load_first(x + i, std::min(end, vocab_size) - i, -INFINITY);
                const Vec weight = exp_of_negative((logit - max_logit) / row_temperature);
                store_first(row_weights + i, weight, end - i);
                sum += weight;
            }
            block_weights[row * blocks + block] = sum_lanes(sum);
        }
    }
}
