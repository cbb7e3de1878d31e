// Keys and values in pages, which hold their floats by position, head and feature. This follows `PageTable` in Rust.

constexpr int PAGE_LEN = 32;

// The words with which a row of a table starts. The addresses of its pages follow.
enum RowHeader { ROW_START, ROW_FRESH, ROW_END, ROW_WRITES, ROW_PAGES };

// A tensor by batch, head, position and feature.
struct Table {
    const i64* words;
    // The words of a row, which are none if the tensor is in one piece, and which of them says where its positions end.
    i64 stride, bound;

    __device__ const i64* row(i64 batch) const { return words + batch * stride; }

    // Where a head has the features of a position. It is null if they are zeros.
    __device__ float* find(i64 batch, i64 head, i64 position, i64 heads, i64 len) const {
        const i64* own = row(batch);
        if (position < own[ROW_START] || position >= own[bound]) return nullptr;
        const u64 place = position - own[ROW_START];
        return (float*)own[ROW_PAGES + place / PAGE_LEN] + (place % PAGE_LEN * heads + head) * len;
    }

    // The same, and null unless the position is new and is the row's to write.
    __device__ float* find_fresh(i64 batch, i64 head, i64 position, i64 heads, i64 len) const {
        const i64* own = row(batch);
        return own[ROW_WRITES] && position >= own[ROW_FRESH] ? find(batch, head, position, heads, len) : nullptr;
    }
};
