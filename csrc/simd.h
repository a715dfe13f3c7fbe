// Defines the widest float vector that the compiler's target has, and operations on it.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(kLanes * sizeof(float))));
typedef int32_t IntVec __attribute__((vector_size(kLanes * sizeof(float))));

struct BFloat16 {
    uint16_t bits;
};

template <typename To, typename From>
To bit_cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

inline float to_float(float x) { return x; }

inline float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

inline void store(float* to, float x) { *to = x; }

inline void store(BFloat16* to, float x) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    // This rounds to the nearest value, with ties to even.
    const uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    const bool is_nan = x != x;
    to->bits = is_nan ? 0x7FC0 : rounded;
}

inline Vec load(const float* from) {
    Vec v;
    std::memcpy(&v, from, sizeof v);
    return v;
}

// Loads the first `count` lanes, which may be none or all, and sets the others to `padding`.
inline Vec load_first(const float* from, int64_t count, float padding = 0) {
    if (__builtin_expect(count >= kLanes, 1)) return load(from);
    Vec v = Vec{} + padding;
    if (count > 0) std::memcpy(&v, from, count * sizeof(float));
    return v;
}

inline void store_first(float* to, Vec v, int64_t count) {
    if (__builtin_expect(count >= kLanes, 1)) {
        std::memcpy(to, &v, sizeof v);
    } else if (count > 0) {
        const Vec copy = v;
        std::memcpy(to, &copy, count * sizeof(float));
    }
}

inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

inline int64_t count_vectors(int64_t count) { return divide_up(count, kLanes); }

// Returns `count` values as floats, followed by zeros up to `padded`. The result is the input
// itself where that is possible, and otherwise a copy in `scratch`.
template <typename T>
const float* as_floats(const T* from, int64_t count, int64_t padded, Vec* scratch) {
    if (sizeof(T) == sizeof(float) && count == padded) return reinterpret_cast<const float*>(from);
    float* to = reinterpret_cast<float*>(scratch);
    for (int64_t i = 0; i < count; ++i) to[i] = to_float(from[i]);
    for (int64_t i = count; i < padded; ++i) to[i] = 0;
    return to;
}

// Returns every other lane of `a`, then of `b`, from `kFirst` on.
template <int kFirst, int... kLane>
Vec every_other(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
    return __builtin_shuffle(a, b, IntVec{(2 * kLane + kFirst)...});
#endif
}

using LaneIndices = std::make_integer_sequence<int, kLanes>;

inline Vec evens(Vec a, Vec b) { return every_other<0>(a, b, LaneIndices{}); }

inline Vec odds(Vec a, Vec b) { return every_other<1>(a, b, LaneIndices{}); }

inline float sum_lanes(Vec v) {
    for (int count = kLanes; count > 1; count /= 2) v = evens(v, v) + odds(v, v);
    return v[0];
}

inline float max_lanes(Vec v) {
    for (int count = kLanes; count > 1; count /= 2) {
        v = evens(v, v) > odds(v, v) ? evens(v, v) : odds(v, v);
    }
    return v[0];
}

inline float dot(const float* a, const float* b, int64_t count) {
    Vec sum = {};
    for (int64_t i = 0; i < count; i += kLanes) {
        sum += load_first(a + i, count - i) * load_first(b + i, count - i);
    }
    return sum_lanes(sum);
}

// Lane i of the result is the sum of the lanes of v[i].
template <int kCount = kLanes>
inline __attribute__((always_inline)) Vec sum_each(const Vec* v) {
    if constexpr (kCount == 1) {
        return v[0];
    } else {
        const Vec a = sum_each<kCount / 2>(v);
        const Vec b = sum_each<kCount / 2>(v + kCount / 2);
        return evens(a, b) + odds(a, b);
    }
}

inline __attribute__((always_inline)) void transpose(Vec (&v)[kLanes]) {
#pragma GCC unroll 4
    for (int round = 1; round < kLanes; round *= 2) {
        Vec next[kLanes];
#pragma GCC unroll 8
        for (int i = 0; i < kLanes / 2; ++i) {
            next[i] = evens(v[2 * i], v[2 * i + 1]);
            next[kLanes / 2 + i] = odds(v[2 * i], v[2 * i + 1]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) v[i] = next[i];
    }
}

// Computes e^x for x <= 0 as 2^n * e^r, with |r| <= ln(2) / 2. In that range, eight terms of the
// Taylor series are exact in fp32.
inline Vec exp_of_negative(Vec x) {
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    constexpr float kRounder = 12582912.0f;
    const Vec shifted = x * 1.44269504f + kRounder;
    const Vec n = shifted - kRounder;
    // For precision, n * ln(2) is subtracted in two parts.
    const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vec series = Vec{} + 1.0f / 5040;
    for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        series = series * r + term;
    }
    const Vec power = bit_cast<Vec>((bit_cast<IntVec>(shifted) + 127) << 23);
    return x < -87.0f ? Vec{} : series * power;
}
