// Writing positions into pages, and reading them out again.

extern "C" __global__ void read_pages(float* y, Table from, i64 batch, i64 heads, i64 positions, i64 len) {
    const i64 fours = (len + 3) / 4;
    FOR_EACH(i, batch * heads * positions * fours) {
        const i64 row = i / fours, first = 4 * (i - row * fours), head = row / positions;
        const float* features = from.find(head / heads, head % heads, row - head * positions, heads, len);
        store_four(y + row * len + first, load_four(features + (features ? first : 0), features ? len - first : 0), len - first);
    }
}

// Fills the last `count` positions of each row: with those of `old`, which has `past` of them, then with the `fresh` ones of `x`,
// and then with zeros. The fresh ones end at the row's entry in `ends`, if there are any, and else at the row's end.
//
// If the earlier positions are in pages already, `old` is null, and an end that is not right behind them fails the op.
extern "C" __global__ void append_to_pages(Table y, const float* x, const float* old, const i64* ends, i64 batch, i64 heads,
                                           i64 count, i64 len, i64 past, i64 fresh, i64 by_batch, i64 by_head, i64 by_position,
                                           i64* fault) {
    const i64 fours = (len + 3) / 4;
    FOR_EACH(i, batch * heads * count * fours) {
        const i64 row = i / fours, first = 4 * (i - row * fours), own = row / count / heads, head = row / count % heads;
        const i64 kept = y.row(own)[ROW_FRESH], position = kept + row % count, end = ends ? ends[own] : kept + count;
        if (end < kept + fresh || end > kept + smaller(count, past + fresh)) {
            raise_fault(fault, end);
            continue;
        }
        Floats four = {};
        if (position < end - fresh) {
            four = load_four(old + ((own * heads + head) * past + position) * len + first, len - first);
        } else if (position < end) {
            const i64 start = own * by_batch + head * by_head + (position - end + fresh) * by_position;
            four = load_four(x + start + first, len - first);
        }
        float* features = y.find_fresh(own, head, position, heads, len);
        if (features) store_four(features + first, four, len - first);
    }
}
