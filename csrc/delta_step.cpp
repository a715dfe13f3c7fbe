// One token of the gated delta rule. The arguments are described at `delta_step` in kernels/delta_step.py, but here
// q and k are normalised and repeated for every head, and the decay is no logarithm.

#include <algorithm>
#include <cstdint>
#include <vector>

extern "C" void delta_step_float32(const float* q, const float* k, const float* v, const float* decay,
                                   const float* beta, float* states, const int64_t* places, float* out, int64_t rows,
                                   int64_t heads, int64_t key_dim, int64_t value_dim, int64_t threads) {
#pragma omp parallel num_threads(threads)
    {
        std::vector<float> storage(value_dim);
        float* __restrict change = storage.data();
        // One task: one head's state, which comes from memory once and is then in the cache.
#pragma omp for schedule(static)
        for (int64_t task = 0; task < rows * heads; ++task) {
            float* __restrict result = out + task * value_dim;
            std::fill_n(result, value_dim, 0.0f);
            if (!places[task / heads]) continue;
            float* __restrict state = states + (places[task / heads] * heads + task % heads) * key_dim * value_dim;
            const float *query = q + task * key_dim, *key = k + task * key_dim, kept = decay[task];
            std::fill_n(change, value_dim, 0.0f);
            for (int64_t i = 0; i < key_dim; ++i)
                for (int64_t j = 0; j < value_dim; ++j) change[j] += key[i] * state[i * value_dim + j];
            for (int64_t j = 0; j < value_dim; ++j)
                change[j] = (v[task * value_dim + j] - kept * change[j]) * beta[task];
            for (int64_t i = 0; i < key_dim; ++i)
                for (int64_t j = 0; j < value_dim; ++j) {
                    const float updated = kept * state[i * value_dim + j] + key[i] * change[j];
                    state[i * value_dim + j] = updated;
                    result[j] += query[i] * updated;
                }
        }
    }
}
