// Causal attention over packed sequences, which reads shared prefixes in place. `VarlenMetadata` in
// kernels/varlen_attention.py describes the indices. As in FlashAttention-2, the backward pass
// computes the scores again: once for the queries' gradients, and once for the keys' and values'.
// So each result has one writer, and does not depend on the number of threads.

#include <algorithm>
#include <cmath>
#include <vector>

#include "matmul.h"
#include "simd.h"

namespace {

// A block of queries has about this many rows, one for each token and query head of a KV head.
constexpr int64_t kQueryRows = 192;
constexpr int64_t kKeys = 192;

struct Problem {
    const float* q;
    const float* k;
    const float* v;
    const int64_t* kv_indices;
    const int32_t* query_offsets;
    const int32_t* key_offsets;
    int64_t segments;
    int64_t kv_heads;
    int64_t q_per_kv;
    int64_t head_dim;
    // The floats from one KV head to the next. A cache has a head's value after its key.
    int64_t kv_stride;
    int64_t window;
    float scale;

    int64_t tokens_per_block() const { return std::max<int64_t>(1, kQueryRows / q_per_kv); }
};

// Consecutive tokens of the pass, for one KV head.
struct Block {
    int64_t segment;
    int64_t kv_head;
    int64_t start;
    int64_t end;
};

// The keys of a block that one query attends to.
struct Range {
    int64_t start;
    int64_t end;
};

std::vector<Block> split_segments(const Problem& p, int64_t tokens) {
    std::vector<Block> blocks;
    for (int64_t segment = 0; segment < p.segments; ++segment) {
        const int64_t end = p.query_offsets[segment + 1];
        for (int64_t start = p.query_offsets[segment]; start < end; start += tokens) {
            for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
                blocks.push_back({segment, kv_head, start, std::min(end, start + tokens)});
            }
        }
    }
    return blocks;
}

// A thread's buffers, with a block of queries and a block of keys in them.
class Worker {
public:
    explicit Worker(const Problem& problem)
        : p(problem),
          max_rows(p.tokens_per_block() * p.q_per_kv),
          queries(max_rows * p.head_dim),
          d_out(queries.size()),
          sums(queries.size()),
          keys(kKeys * p.head_dim),
          values(keys.size()),
          scores(max_rows * kKeys / kLanes),
          d_scores(scores.size()),
          visible(p.tokens_per_block()) {}

    void attend(const Block& block, float* out, float* lse) {
        load_queries(block, p.q, queries);
        std::fill(sums.begin(), sums.end(), 0);
        std::vector<float> max_scores(rows, -1e30f);
        std::vector<float> denominators(rows);
        for_each_key_block(block, [&] {
            multiply_transposed(queries, keys, scores);
            for (int64_t row = 0; row < rows; ++row) {
                Vec* x = mask_row(row);
                Vec largest = Vec{} + max_scores[row];
                for (int64_t i = 0; i < key_vectors; ++i) largest = x[i] > largest ? x[i] : largest;
                const float max_score = max_lanes(largest);
                Vec sum = {};
                for (int64_t i = 0; i < key_vectors; ++i) {
                    x[i] = exp_of_negative((x[i] - max_score) * p.scale);
                    sum += x[i];
                }
                if (denominators[row] != 0 && max_score != max_scores[row]) {
                    const float rescale = std::exp((max_scores[row] - max_score) * p.scale);
                    denominators[row] *= rescale;
                    for (int64_t i = 0; i < p.head_dim; ++i) sums[row * p.head_dim + i] *= rescale;
                }
                denominators[row] += sum_lanes(sum);
                max_scores[row] = max_score;
            }
            add_to_sums(scores, values);
        });
        for (int64_t row = 0; row < rows; ++row) {
            const int64_t head = find_head(block, row);
            lse[head] = max_scores[row] * p.scale + std::log(denominators[row]);
            store_sums(row, 1 / denominators[row], out + head * p.head_dim);
        }
    }

    // `deltas` gets the product of each output with its gradient.
    void compute_query_gradients(const Block& block, const float* grad, const float* out,
                                 const float* lse, float* deltas, float* d_q) {
        load_queries(block, p.q, queries);
        load_queries(block, grad, d_out);
        std::fill(sums.begin(), sums.end(), 0);
        for (int64_t row = 0; row < rows; ++row) {
            const int64_t head = find_head(block, row);
            deltas[head] = dot(&d_out[row * p.head_dim], out + head * p.head_dim, p.head_dim);
        }
        for_each_key_block(block, [&] {
            compute_score_gradients(block, lse, deltas);
            add_to_sums(d_scores, keys);
        });
        for (int64_t row = 0; row < rows; ++row) {
            store_sums(row, 1, d_q + find_head(block, row) * p.head_dim);
        }
    }

    void compute_kv_gradients(const Block& block, const float* grad, const float* lse,
                              const float* deltas, const int32_t* key_ends,
                              const int32_t* positions, float* d_k, float* d_v) {
        const int64_t* segment_end = p.kv_indices + p.key_offsets[block.segment + 1];
        const int64_t following = p.query_offsets[block.segment + 1] - block.start;
        load_keys(segment_end - following, block.end - block.start, block.kv_head);
        const int64_t stride = p.kv_heads * p.head_dim;
        const int64_t offset = block.start * stride + block.kv_head * p.head_dim;
        // Whoever attends to a token also attends to those before it, so `key_ends` only falls.
        const int64_t last_end = key_ends[block.start];
        int64_t attended = key_count;
        for (int64_t start = block.start; start < last_end; start += p.tokens_per_block()) {
            const int64_t end = std::min(last_end, start + p.tokens_per_block());
            bool sees_any = false;
            for (int64_t token = start; token < end; ++token) {
                while (key_ends[block.start + attended - 1] <= token) --attended;
                Range& range = visible[token - start];
                range = find_visible(positions[token] - positions[block.start], attended);
                sees_any |= range.start < range.end;
            }
            if (!sees_any) continue;
            const Block query_block = {block.segment, block.kv_head, start, end};
            load_queries(query_block, p.q, queries);
            load_queries(query_block, grad, d_out);
            compute_score_gradients(query_block, lse, deltas);
            const bool accumulates = start > block.start;
            multiply_matrices({as_floats(scores), 1, kKeys}, {d_out.data(), p.head_dim, 1},
                              d_v + offset, stride, key_count, p.head_dim, rows, accumulates);
            multiply_matrices({as_floats(d_scores), 1, kKeys}, {queries.data(), p.head_dim, 1},
                              d_k + offset, stride, key_count, p.head_dim, rows, accumulates);
        }
    }

private:
    static float* as_floats(std::vector<Vec>& vectors) {
        return reinterpret_cast<float*>(vectors.data());
    }

    // Returns a row's index in [tokens * heads].
    int64_t find_head(const Block& block, int64_t row) const {
        const int64_t token = block.start + row / p.q_per_kv;
        return (token * p.kv_heads + block.kv_head) * p.q_per_kv + row % p.q_per_kv;
    }

    // The query's position counts from the first of the `count` keys.
    Range find_visible(int64_t position, int64_t count) const {
        const int64_t start = p.window ? position + 1 - p.window : 0;
        return {std::clamp<int64_t>(start, 0, count), std::clamp<int64_t>(position + 1, 0, count)};
    }

    void load_queries(const Block& block, const float* from, std::vector<float>& to) {
        rows = (block.end - block.start) * p.q_per_kv;
        for (int64_t row = 0; row < rows; row += p.q_per_kv) {
            const float* source = from + find_head(block, row) * p.head_dim;
            std::copy_n(source, p.q_per_kv * p.head_dim, &to[row * p.head_dim]);
        }
    }

    void load_keys(const int64_t* indices, int64_t count, int64_t kv_head) {
        key_count = count;
        key_vectors = count_vectors(count);
        for (int64_t i = 0; i < count; ++i) {
            const int64_t offset = (indices[i] * p.kv_heads + kv_head) * p.kv_stride;
            std::copy_n(p.k + offset, p.head_dim, &keys[i * p.head_dim]);
            std::copy_n(p.v + offset, p.head_dim, &values[i * p.head_dim]);
        }
    }

    // Loads in turn each block of the keys that these queries attend to, and calls `visit`.
    template <typename Visit>
    void for_each_key_block(const Block& block, Visit visit) {
        const int64_t* indices = p.kv_indices + p.key_offsets[block.segment];
        const int64_t length = p.key_offsets[block.segment + 1] - p.key_offsets[block.segment];
        const int64_t position = length - (p.query_offsets[block.segment + 1] - block.start);
        const int64_t tokens = block.end - block.start;
        const int64_t end = position + tokens;
        for (int64_t start = find_visible(position, end).start; start < end; start += kKeys) {
            load_keys(indices + start, std::min(kKeys, end - start), block.kv_head);
            for (int64_t token = 0; token < tokens; ++token) {
                visible[token] = find_visible(position + token - start, key_count);
            }
            visit();
        }
    }

    void multiply_transposed(const std::vector<float>& by_query, const std::vector<float>& by_key,
                             std::vector<Vec>& products) {
        multiply_matrices({by_query.data(), p.head_dim, 1}, {by_key.data(), 1, p.head_dim},
                          as_floats(products), kKeys, rows, key_count, p.head_dim, false);
    }

    void add_to_sums(std::vector<Vec>& weights, const std::vector<float>& by_key) {
        multiply_matrices({as_floats(weights), kKeys, 1}, {by_key.data(), p.head_dim, 1},
                          sums.data(), p.head_dim, rows, p.head_dim, key_count, true);
    }

    void store_sums(int64_t row, float factor, float* to) const {
        for (int64_t i = 0; i < p.head_dim; ++i) to[i] = sums[row * p.head_dim + i] * factor;
    }

    // Returns a row of scores, with minus infinity for the keys that it does not attend to.
    Vec* mask_row(int64_t row) {
        float* x = as_floats(scores) + row * kKeys;
        const Range range = visible[row / p.q_per_kv];
        std::fill(x, x + range.start, -INFINITY);
        std::fill(x + range.end, x + key_vectors * kLanes, -INFINITY);
        return reinterpret_cast<Vec*>(x);
    }

    // Leaves the probabilities in `scores`, and the gradient of q @ k.T in `d_scores`.
    void compute_score_gradients(const Block& block, const float* lse, const float* deltas) {
        multiply_transposed(queries, keys, scores);
        multiply_transposed(d_out, values, d_scores);
        for (int64_t row = 0; row < rows; ++row) {
            const int64_t head = find_head(block, row);
            const float row_lse = lse[head];
            const float delta = deltas[head];
            const float scale = p.scale;
            Vec* x = mask_row(row);
            Vec* d_x = &d_scores[row * kKeys / kLanes];
            for (int64_t i = 0; i < key_vectors; ++i) {
                x[i] = exp_of_negative(x[i] * scale - row_lse);
                d_x[i] = x[i] * (d_x[i] - delta) * scale;
            }
        }
    }

    const Problem p;
    const int64_t max_rows;
    int64_t rows = 0;
    int64_t key_count = 0;
    int64_t key_vectors = 0;
    // These three are [rows, head_dim].
    std::vector<float> queries;
    std::vector<float> d_out;
    std::vector<float> sums;
    // These two are [key_count, head_dim].
    std::vector<float> keys;
    std::vector<float> values;
    // These two are [rows, kKeys].
    std::vector<Vec> scores;
    std::vector<Vec> d_scores;
    std::vector<Range> visible;  // for each token
};

}  // namespace

// `lse` is [tokens, heads], and the scale is positive.
extern "C" void varlen_attention_float32(const float* q, const float* k, const float* v,
                                         const int64_t* kv_indices, const int32_t* query_offsets,
                                         const int32_t* key_offsets, int64_t segments,
                                         int64_t kv_heads, int64_t q_per_kv, int64_t head_dim,
                                         int64_t kv_stride, int64_t window, double scale,
                                         float* out, float* lse, int64_t threads) {
    const Problem p = {q,        k,        v,        kv_indices, query_offsets, key_offsets, segments,
                       kv_heads, q_per_kv, head_dim, kv_stride,  window,        float(scale)};
    const std::vector<Block> blocks = split_segments(p, p.tokens_per_block());
#pragma omp parallel num_threads(threads)
    {
        Worker worker(p);
        // GCC 8, which RHEL 8 has, cannot share out a range-based loop.
#pragma omp for schedule(dynamic)
        for (size_t i = 0; i < blocks.size(); ++i) worker.attend(blocks[i], out, lse);
    }
}

extern "C" void varlen_attention_backward_float32(
    const float* q, const float* k, const float* v, const int64_t* kv_indices,
    const int32_t* query_offsets, const int32_t* key_offsets, int64_t segments, int64_t kv_heads,
    int64_t q_per_kv, int64_t head_dim, int64_t kv_stride, int64_t window, double scale,
    const float* grad, const float* out, const float* lse, const int32_t* key_ends,
    const int32_t* positions, float* d_q, float* d_k, float* d_v, int64_t threads) {
    const Problem p = {q,        k,        v,        kv_indices, query_offsets, key_offsets, segments,
                       kv_heads, q_per_kv, head_dim, kv_stride,  window,        float(scale)};
    const std::vector<Block> query_blocks = split_segments(p, p.tokens_per_block());
    // These are smaller, because all samples of a group attend to a block of its prompt.
    const std::vector<Block> key_blocks = split_segments(p, 64);
    std::vector<float> deltas(query_offsets[segments] * kv_heads * q_per_kv);
#pragma omp parallel num_threads(threads)
    {
        Worker worker(p);
#pragma omp for schedule(dynamic)
        for (size_t i = 0; i < query_blocks.size(); ++i) {
            worker.compute_query_gradients(query_blocks[i], grad, out, lse, deltas.data(), d_q);
        }
#pragma omp for schedule(dynamic)
        for (size_t i = 0; i < key_blocks.size(); ++i) {
            worker.compute_kv_gradients(key_blocks[i], grad, lse, deltas.data(), key_ends,
                                        positions, d_k, d_v);
        }
    }
}
