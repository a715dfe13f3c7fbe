// The matrix product of training and prefill, for processors on which MKL is slow.

#include "matmul.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "simd.h"

namespace {

// The sums of a tile of c stay in registers: 24 of the 32 that AVX-512 has, or 12 of 16 elsewhere.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int64_t kBlockRows = 96;
constexpr int64_t kBlockColumns = 192;
constexpr int64_t kBlockDepth = 384;
constexpr int kLineFloats = 16;

// Packs b as [tiles, depth, kTileVectors], with zeros after its last column.
void pack_b(Matrix b, int64_t depth, int64_t columns, Vec* packed) {
    const int64_t padded = divide_up(columns, kTileColumns) * kTileColumns;
    const auto find = [&](int64_t k, int64_t n) {
        return packed + (n / kTileColumns * depth + k) * kTileVectors + n % kTileColumns / kLanes;
    };
    if (b.column_stride == 1) {
        for (int64_t k = 0; k < depth; ++k) {
            for (int64_t n = 0; n < padded; n += kLanes) {
                __builtin_prefetch(b.from(k + 8, n).data);
                *find(k, n) = load_first(b.from(k, n).data, columns - n);
            }
        }
        return;
    }
    for (int64_t n = 0; n < padded; n += kLanes) {
        for (int64_t k = 0; k < depth; k += kLanes) {
            Vec block[kLanes];
#pragma GCC unroll 16
            for (int i = 0; i < kLanes; ++i) {
                __builtin_prefetch(b.from(k, n + kLanes + i).data, 0, 2);
                block[i] = load_first(b.from(k, n + i).data, n + i < columns ? depth - k : 0);
            }
            transpose(block);
            const int64_t count = std::min<int64_t>(kLanes, depth - k);
            for (int64_t i = 0; i < count; ++i) *find(k + i, n) = block[i];
        }
    }
}

// Packs a as [tiles, depth, kTileRows], with zeros after its last row.
void pack_a(Matrix a, int64_t rows, int64_t depth, float* packed) {
    for (int64_t k = 0; k < depth; ++k) {
        for (int64_t m = 0; m < rows; m += kLineFloats) __builtin_prefetch(a.from(m, k + 8).data);
        for (int64_t m = 0; m < rows; m += kTileRows) {
            float* to = packed + m * depth + k * kTileRows;
            if (a.row_stride == 1 && m + kTileRows <= rows) {
                std::memcpy(to, a.from(m, k).data, kTileRows * sizeof(float));
                continue;
            }
            for (int i = 0; i < kTileRows; ++i) to[i] = m + i < rows ? *a.from(m + i, k).data : 0;
        }
    }
}

// Computes one tile of c. The tiles of a and b are whole, even at the edge of c.
void multiply_tile(Matrix a, const Vec* b, float* c, int64_t c_stride, int64_t rows,
                   int64_t columns, int64_t depth, bool accumulates) {
    for (int m = 0; m < rows; ++m) {
        for (int n = 0; n < columns; n += kLineFloats) __builtin_prefetch(c + m * c_stride + n, 1);
    }
    Vec sums[kTileRows][kTileVectors] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 6
        for (int m = 0; m < kTileRows; ++m) {
#pragma GCC unroll 4
            for (int v = 0; v < kTileVectors; ++v) {
                sums[m][v] += b[k * kTileVectors + v] * *a.from(m, k).data;
            }
        }
    }
#pragma GCC unroll 6
    for (int m = 0; m < kTileRows; ++m) {
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) {
            float* to = c + m * c_stride + v * kLanes;
            const int64_t count = m < rows ? columns - v * kLanes : 0;
            store_first(to, accumulates ? sums[m][v] + load_first(to, count) : sums[m][v], count);
        }
    }
}

// Multiplies up to kBlockRows rows of a by a packed block of b.
void multiply_block(Matrix a, const Vec* b, float* c, int64_t c_stride, int64_t rows,
                    int64_t columns, int64_t depth, bool accumulates) {
    static thread_local std::vector<float> packed(kBlockRows * kBlockDepth);
    // Whole tiles of a row-major matrix are read in place.
    const int64_t rows_in_place = a.column_stride == 1 ? rows - rows % kTileRows : 0;
    if (rows_in_place < rows) {
        pack_a(a.from(rows_in_place, 0), rows - rows_in_place, depth, packed.data());
    }
    for (int64_t m = 0; m < rows; m += kTileRows) {
        Matrix tile = a.from(m, 0);
        if (m < rows_in_place) {
            // A row is too short for the hardware to prefetch it.
            for (int64_t k = 0; k < depth; k += kLineFloats) {
                for (int i = 0; i < kTileRows; ++i) {
                    __builtin_prefetch(tile.from(kTileRows + i, k).data, 0, 2);
                }
            }
        } else {
            tile = {packed.data() + (m - rows_in_place) * depth, 1, kTileRows};
        }
        for (int64_t n = 0; n < columns; n += kTileColumns) {
            multiply_tile(tile, b + n / kLanes * depth, c + m * c_stride + n, c_stride,
                          std::min<int64_t>(kTileRows, rows - m),
                          std::min<int64_t>(kTileColumns, columns - n), depth, accumulates);
        }
    }
}

}  // namespace

void multiply_matrices(Matrix a, Matrix b, float* c, int64_t c_stride, int64_t rows,
                       int64_t columns, int64_t depth, bool accumulates) {
    static thread_local std::vector<Vec> packed(kBlockDepth * kBlockColumns / kLanes);
    const int64_t depth_step = divide_up(depth, divide_up(depth, kBlockDepth));
    for (int64_t n = 0; n < columns; n += kBlockColumns) {
        const int64_t block_columns = std::min(kBlockColumns, columns - n);
        for (int64_t k = 0; k < depth; k += depth_step) {
            const int64_t block_depth = std::min(depth_step, depth - k);
            pack_b(b.from(k, n), block_depth, block_columns, packed.data());
            for (int64_t m = 0; m < rows; m += kBlockRows) {
                multiply_block(a.from(m, k), packed.data(), c + m * c_stride + n, c_stride,
                               std::min(kBlockRows, rows - m), block_columns, block_depth,
                               accumulates || k > 0);
            }
        }
    }
}

// The threads share out blocks of c, so the result does not depend on their number.
extern "C" void matmul_float32(const float* a, const float* b, float* c, int64_t rows,
                               int64_t columns, int64_t depth, int64_t a_is_transposed,
                               int64_t b_is_transposed, int64_t accumulates, int64_t threads) {
    const Matrix left = a_is_transposed ? Matrix{a, 1, rows} : Matrix{a, depth, 1};
    const Matrix right = b_is_transposed ? Matrix{b, 1, depth} : Matrix{b, columns, 1};
    // Each task packs its own block of b, so the rows are split only as far as an even load needs.
    const int64_t column_blocks = divide_up(columns, kBlockColumns);
    int64_t splits = 1;
    if (column_blocks < 8 * threads) splits = threads / std::gcd(threads, column_blocks);
    const int64_t task_rows = std::max(kBlockRows, divide_up(rows, splits * kTileRows) * kTileRows);
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t m = 0; m < rows; m += task_rows) {
        for (int64_t n = 0; n < columns; n += kBlockColumns) {
            multiply_matrices(left.from(m, 0), right.from(0, n), c + m * columns + n, columns,
                              std::min(task_rows, rows - m), std::min(kBlockColumns, columns - n),
                              depth, accumulates);
        }
    }
}

// torch's BLAS on x86 is MKL, which has its best kernels, and AVX-512, only for Intel's processors.
extern "C" int is_faster_than_mkl() {
#if defined(__AVX2__) && defined(__FMA__)
    return !__builtin_cpu_is("intel");
#else
    return 0;
#endif
}
