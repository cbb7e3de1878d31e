// Conversion between element types, by the rules of the CPU's `cast`.

// Drops the lowest `shift` bits, rounding to the nearest and at a tie to even.
__device__ __forceinline__ unsigned round_off(unsigned bits, int shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

__device__ __forceinline__ unsigned to_half(float x) {
    unsigned sign = __float_as_uint(x) >> 16 & 0x8000u, rest = __float_as_uint(x) & 0x7fffffffu;
    if (rest > 0x7f800000u) return sign | 0x7e00u;
    if (rest >= 0x47800000u) return sign | 0x7c00u;
    if (rest >= 0x38800000u) return sign | round_off(rest - 0x38000000u, 13);
    // A float near 0.5 has the spacing of the smallest halves, so the addition does the rounding.
    return sign | (__float_as_uint(__fadd_rn(__uint_as_float(rest), 0.5f)) - 0x3f000000u);
}

__device__ __forceinline__ unsigned to_bfloat(float x) { return x != x ? 0x7fc0u : round_off(__float_as_uint(x), 16); }

// A float is cut towards zero and held within the range. An integer keeps its bits.
// NaN becomes the least int32 or int64, and zero in the other types.
__device__ __forceinline__ u64 to_integer(double x, int type) {
    const double half_range = 9223372036854775808.0;
    if (x != x) return type == I64 ? 1ull << 63 : type == I32 ? 1ull << 31 : 0;
    if (type == U64) return x >= 2 * half_range ? ~0ull : x > 0 ? (u64)x : 0;
    return x >= half_range ? ~0ull >> 1 : x <= -half_range ? 1ull << 63 : (u64)(i64)x;
}
__device__ __forceinline__ u64 to_integer(i64 x, int) { return x; }
__device__ __forceinline__ u64 to_integer(u64 x, int) { return x; }

// Stores up to four of `count` elements, from element `i` on.
template <class Wide> __device__ __forceinline__ void store(void* y, int type, i64 i, i64 count, const Four<Wide>& x) {
    auto integer = [=](Wide value) { return to_integer(value, type); };
    auto narrow = [=](Wide value) { return type == F16 ? to_half((float)value) : to_bfloat((float)value); };
    switch (type) {
        case F32: store_mapped((float*)y + i, count, [](Wide value) { return (float)value; }, x); break;
        case F64: store_mapped((double*)y + i, count, [](Wide value) { return (double)value; }, x); break;
        case F16: case BF16: store_mapped((unsigned short*)y + i, count, narrow, x); break;
        case I8: case U8: store_mapped((unsigned char*)y + i, count, integer, x); break;
        case I16: case U16: store_mapped((unsigned short*)y + i, count, integer, x); break;
        case I32: case U32: store_mapped((unsigned*)y + i, count, integer, x); break;
        case I64: case U64: store_mapped((u64*)y + i, count, integer, x); break;
        default: store_mapped((unsigned char*)y + i, count, [](Wide value) { return value != 0; }, x);
    }
}

template <class Wide, class T> __device__ __forceinline__ Four<Wide> widened(const void* x, i64 i, i64 count) {
    return map_four<Wide>([](T value) { return (Wide)value; }, load_four((const T*)x + i, count));
}

__device__ __forceinline__ Floats load_floats(const void* x, int type, i64 i, i64 count) {
    if (type == F32) return load_four((const float*)x + i, count);
    auto widen = [=](unsigned bits) { return type == F16 ? from_half(bits) : __uint_as_float(bits << 16); };
    return map_four<float>(widen, load_four((const unsigned short*)x + i, count));
}

__device__ __forceinline__ Four<i64> load_integers(const void* x, int type, i64 i, i64 count) {
    switch (type) {
        case I8: return widened<i64, signed char>(x, i, count);
        case I16: return widened<i64, short>(x, i, count);
        case I32: return widened<i64, int>(x, i, count);
        case I64: return widened<i64, i64>(x, i, count);
        case U16: return widened<i64, unsigned short>(x, i, count);
        case U32: return widened<i64, unsigned>(x, i, count);
        default: return widened<i64, unsigned char>(x, i, count);
    }
}

extern "C" __global__ void cast(void* y, int to, const void* x, int from, i64 count) {
    FOR_EACH_FOUR(i, count) {
        const i64 left = count - i;
        switch (from) {
            case F32: case F16: case BF16: store(y, to, i, left, load_floats(x, from, i, left)); break;
            case F64: store(y, to, i, left, load_four((const double*)x + i, left)); break;
            case U64: store(y, to, i, left, load_four((const u64*)x + i, left)); break;
            default: store(y, to, i, left, load_integers(x, from, i, left));
        }
    }
}
