// Paged decode attention. The arguments are described at `decode_attention` in kernels/decode_attention.py.

#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"

namespace {

constexpr int64_t kPrefetchAhead = 4;  // tokens; slots are scattered, so the hardware cannot guess them

float dot(const float* a, const float* b, int64_t count) {
    Vec sums = {};
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) sums += load(a + i) * load(b + i);
    for (int half = kLanes / 2; half; half /= 2)
        for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
    float sum = sums[0];
    for (; i < count; ++i) sum += a[i] * b[i];
    return sum;
}

void softmax(float* scores, int64_t count, float scale, float softcap) {
    for (int64_t t = 0; t < count; ++t)
        scores[t] = softcap ? softcap * std::tanh(scores[t] * scale / softcap) : scores[t] * scale;
    const float top = *std::max_element(scores, scores + count);
    float total = 0;
    for (int64_t t = 0; t < count; ++t) total += scores[t] = std::exp(scores[t] - top);
    for (int64_t t = 0; t < count; ++t) scores[t] /= total;
}

template <typename T>
void attend(const T* q, const T* k, const T* v, T* cache, const int32_t* slots, const int64_t* starts,
            const int64_t* positions, T* out, int64_t rows, int64_t kv_heads, int64_t group, int64_t dim,
            int64_t window, float scale, float softcap, int threads) {
#pragma omp parallel num_threads(threads)
    {
        std::vector<float> scores, sums(group * dim), query_scratch(group * dim), scratch(dim);
        // One task: one row and one KV head, whose keys are read once for all its query heads.
#pragma omp for schedule(guided)
        for (int64_t task = 0; task < rows * kv_heads; ++task) {
            const int64_t row = task % rows, head = task / rows, at = row * kv_heads + head, position = positions[row];
            T* result = out + at * group * dim;
            if (position < 0) {
                for (int64_t g = 0; g < group; ++g) std::copy_n(v + at * dim, dim, result + g * dim);
                continue;
            }
            const int64_t count = window ? std::min(window, position + 1) : position + 1;
            const int32_t* seen = slots + starts[row] + position + 1 - count;
            const auto entry = [&](int64_t t) { return cache + (seen[t] * kv_heads + head) * 2 * dim; };
            std::copy_n(k + at * dim, dim, entry(count - 1));
            std::copy_n(v + at * dim, dim, entry(count - 1) + dim);

            const float* queries = as_floats(q + at * group * dim, group * dim, query_scratch.data());
            scores.resize(group * count);
            for (int64_t t = 0; t < count; ++t) {
                const T* upcoming = entry(std::min(t + kPrefetchAhead, count - 1));
                for (int64_t i = 0; i < 2 * dim; i += 64 / sizeof(T)) __builtin_prefetch(upcoming + i);
                const float* key = as_floats(entry(t), dim, scratch.data());
                for (int64_t g = 0; g < group; ++g) scores[g * count + t] = dot(queries + g * dim, key, dim);
            }
            for (int64_t g = 0; g < group; ++g) softmax(scores.data() + g * count, count, scale, softcap);

            std::fill(sums.begin(), sums.end(), 0.0f);
            for (int64_t t = 0; t < count; ++t) {
                const float* value = as_floats(entry(t) + dim, dim, scratch.data());
                for (int64_t g = 0; g < group; ++g) {
                    float* sum = sums.data() + g * dim;
                    const float weight = scores[g * count + t];
#pragma omp simd
                    for (int64_t i = 0; i < dim; ++i) sum[i] += weight * value[i];
                }
            }
            for (int64_t i = 0; i < group * dim; ++i) store(result + i, sums[i]);
        }
    }
}

}  // namespace

#define EXPORT(name, T)                                                                                            \
    extern "C" void name(const T* q, const T* k, const T* v, T* cache, const int32_t* slots, const int64_t* starts, \
                         const int64_t* positions, T* out, int64_t rows, int64_t kv_heads, int64_t group,          \
                         int64_t dim, int64_t window, double scale, double softcap, int64_t threads) {             \
        attend(q, k, v, cache, slots, starts, positions, out, rows, kv_heads, group, dim, window, scale, softcap,  \
               threads);                                                                                           \
    }

EXPORT(decode_attention_float32, float)
EXPORT(decode_attention_bfloat16, BFloat16)
