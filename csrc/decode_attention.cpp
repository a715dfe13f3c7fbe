// Paged decode attention. The arguments are described at `decode_attention` in kernels/decode_attention.py.

#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"

namespace {

// Turns `count` scores into unnormalised weights, with zeros to the end of the last vector. Returns their sum,
// with the sink's weight.
float exponentiate(Vec* scores, int64_t count, float scale, float softcap, float sink) {
    const int64_t blocks = vectors_for(count);
    float* each = reinterpret_cast<float*>(scores);
    for (int64_t b = 0; b < blocks; ++b) scores[b] *= scale;
    if (softcap)
        for (int64_t t = 0; t < count; ++t) each[t] = softcap * std::tanh(each[t] / softcap);
    std::fill(each + count, each + blocks * kLanes, -INFINITY);
    Vec tops = scores[0], totals = {};
    for (int64_t b = 1; b < blocks; ++b) tops = scores[b] > tops ? scores[b] : tops;
    float top = std::max<float>(tops[0], sink);
    for (int lane = 1; lane < kLanes; ++lane) top = std::max<float>(top, tops[lane]);
    for (int64_t b = 0; b < blocks; ++b) totals += scores[b] = exp_of_negative(scores[b] - top);
    float total = std::exp(sink - top);
    for (int lane = 0; lane < kLanes; ++lane) total += totals[lane];
    return total;
}

template <typename T>
void attend(const T* q, const T* k, const T* v, T* cache, const int32_t* slots, const int64_t* starts,
            const int64_t* positions, const float* sinks, T* out, int64_t rows, int64_t kv_heads, int64_t group,
            int64_t dim, int64_t window, float scale, float softcap, int threads) {
    const int64_t width = vectors_for(dim), padded = width * kLanes;
#pragma omp parallel num_threads(threads)
    {
        std::vector<Vec> scores, sums(group * width), query_scratch(group * width), scratch(kLanes * width);
        std::vector<const float*> queries(group);
        std::vector<float> totals(group);
        // One task: one row and one KV head, whose keys are read once for all its query heads.
#pragma omp for schedule(dynamic, 4)
        for (int64_t task = 0; task < rows * kv_heads; ++task) {
            const int64_t row = task % rows, head = task / rows, at = row * kv_heads + head, position = positions[row];
            T* result = out + at * group * dim;
            if (position < 0) {
                for (int64_t g = 0; g < group; ++g) std::copy_n(v + at * dim, dim, result + g * dim);
                continue;
            }
            const int64_t count = window ? std::min(window, position + 1) : position + 1, blocks = vectors_for(count);
            const int32_t* seen = slots + starts[row] + position + 1 - count;
            const auto entry = [&](int64_t t) {  // the last token also pads the last block
                return cache + (seen[std::min(t, count - 1)] * kv_heads + head) * 2 * dim;
            };
            const float* tokens[kLanes];
            const auto read_block = [&](int64_t block, int64_t offset) {
                for (int t = 0; t < kLanes; ++t) {
                    tokens[t] = as_floats(entry(block * kLanes + t) + offset, dim, padded, &scratch[t * width]);
                    // Slots are scattered, so the hardware cannot guess them.
                    const T* upcoming = entry((block + 1) * kLanes + t) + offset;
                    for (int64_t i = 0; i < dim; i += 64 / sizeof(T)) __builtin_prefetch(upcoming + i);
                }
            };
            std::copy_n(k + at * dim, dim, entry(count - 1));
            std::copy_n(v + at * dim, dim, entry(count - 1) + dim);

            scores.resize(group * blocks);
            for (int64_t g = 0; g < group; ++g)
                queries[g] = as_floats(q + (at * group + g) * dim, dim, padded, &query_scratch[g * width]);
            for (int64_t block = 0; block < blocks; ++block) {
                read_block(block, 0);
                for (int64_t g = 0; g < group; ++g) {
                    Vec products[kLanes] = {};
                    for (int64_t i = 0; i < padded; i += kLanes)
#pragma GCC unroll 16
                        for (int t = 0; t < kLanes; ++t) products[t] += load(queries[g] + i) * load(tokens[t] + i);
                    scores[g * blocks + block] = sum_each(products);
                }
            }
            for (int64_t g = 0; g < group; ++g) {
                const float sink = sinks ? sinks[head * group + g] : -INFINITY;
                totals[g] = exponentiate(&scores[g * blocks], count, scale, softcap, sink);
            }

            std::fill(sums.begin(), sums.end(), Vec{});
            for (int64_t block = 0; block < blocks; ++block) {
                read_block(block, dim);
                for (int64_t g = 0; g < group; ++g) {
                    const float* weights = reinterpret_cast<const float*>(&scores[g * blocks + block]);
                    for (int64_t i = 0; i < width; ++i) {
                        Vec parts[2] = {};
#pragma GCC unroll 16
                        for (int t = 0; t < kLanes; ++t) parts[t % 2] += weights[t] * load(tokens[t] + i * kLanes);
                        sums[g * width + i] += parts[0] + parts[1];
                    }
                }
            }
            for (int64_t g = 0; g < group; ++g) {
                const float* sum = reinterpret_cast<const float*>(&sums[g * width]);
                for (int64_t i = 0; i < dim; ++i) store(result + g * dim + i, sum[i] / totals[g]);
            }
        }
    }
}

}  // namespace

#define EXPORT(name, T)                                                                                             \
    extern "C" void name(const T* q, const T* k, const T* v, T* cache, const int32_t* slots, const int64_t* starts, \
                         const int64_t* positions, const float* sinks, T* out, int64_t rows, int64_t kv_heads,      \
                         int64_t group, int64_t dim, int64_t window, double scale, double softcap,                  \
                         int64_t threads) {                                                                         \
        attend(q, k, v, cache, slots, starts, positions, sinks, out, rows, kv_heads, group, dim, window, scale,     \
               softcap, threads);                                                                                   \
    }

EXPORT(decode_attention_float32, float)
EXPORT(decode_attention_bfloat16, BFloat16)
