// Multiplies fp32 matrices on one thread, with the blocking of Goto and van de Geijn: a block of B
// is packed to stay in the L2 cache, and a few rows of A stay in L1 while they pass over it.
#pragma once

#include <cstdint>

// One of the two strides must be 1.
struct Matrix {
    const float* data;
    int64_t row_stride;
    int64_t column_stride;

    Matrix from(int64_t row, int64_t column) const {
        return {data + row * row_stride + column * column_stride, row_stride, column_stride};
    }
};

// Computes c = a @ b, or adds the product to c. They are [rows, columns], [rows, depth] and
// [depth, columns], and `depth` is at least 1.
void multiply_matrices(Matrix a, Matrix b, float* c, int64_t c_stride, int64_t rows,
                       int64_t columns, int64_t depth, bool accumulates);
