// Attention that never writes out its scores. Each query keeps its largest score so far, and scales its sums down
// whenever that grows. Sixteen lanes make a team, and each lane holds four neighbouring features.
//
// The structs are filled word by word in attention.rs, which also has these sizes.

constexpr int LANES = 16, CHUNK = 4 * LANES, TILE_TEAMS = 16, ROW_TEAMS = 32, MOST_STEPS = 10;
// A block gives this many features of each result.
constexpr int CHUNKS = 2, SLICE = CHUNKS * CHUNK;
// Blocks start and end at multiples of this many keys.
constexpr int KEY_GRAIN = 4 * ROW_TEAMS;

struct Strided {
    void* start;
    i64 by_batch, by_head, by_row, by_column;

    template <class T> __device__ T* at(i64 batch, i64 head, i64 row, i64 column) const {
        return (T*)start + batch * by_batch + head * by_head + row * by_row + column * by_column;
    }
};

// Some of the keys or values. If they are in pages, their strides say only which axes broadcast.
struct Stored {
    Strided whole;
    Table pages;
};

// Keys or values. `joined` is null, or gets the past ones followed by the fresh ones. If `past` is in pages, they are those of
// `joined` too.
struct Sequence {
    Stored past, fresh, joined;
    i64 past_rows, batches, heads, rows, len;

    // It gives zeros beyond the last row and the last column.
    __device__ Floats read(i64 batch, i64 head, i64 row, i64 column) const {
        const bool is_past = row < past_rows;
        const Stored& part = is_past ? past : fresh;
        const i64 own = is_past ? row : row - past_rows, count = row < rows ? len - column : 0;
        if (!part.pages.stride) return load_four(part.whole.at<float>(batch, head, own, column), count, part.whole.by_column);
        const float* features = part.pages.find(part.whole.by_batch ? batch : 0, part.whole.by_head ? head : 0, own, heads, len);
        return features ? load_four(features + column, count) : Floats{};
    }
};

enum Kind { MULTIPLY, DIVIDE, CAP, ADD, FILL_WHERE_FALSE, FILL_WHERE_TRUE };

struct Step {
    i64 kind;
    Strided mask;
    // Its number is on the device, or else in `bits`.
    const float* on_device;
    u64 bits;

    __device__ float number() const {
        float value = on_device ? *on_device : from_bits<float>(bits);
        return kind == DIVIDE ? 1 / value : value;
    }
};

// In the order of Rust's `Zeroed`.
enum Zeroed { NO_ROWS, MASKED_ROWS, UNDEFINED_ROWS };

struct Problem {
    i64 batches, heads, group, queries, zeroed;
    Strided query, result;
    Sequence keys, values;
    // Which keys a query sees. `lengths` may be null, and a reach that is negative has no limit.
    const i64* lengths;
    i64 covered, past, pads_queries, backwards, forwards;
    // The first `factors` steps scale the queries, and the others change the scores.
    i64 factors, step_count;
    Step steps[MOST_STEPS];
    // If the keys are cut into several parts, each gives its largest score, its total and its sums for each query.
    i64 parts, part_len;
    float* partial;
};

struct Span {
    i64 start, end;
};

__device__ __forceinline__ Span visible_keys(const Problem& p, i64 batch, i64 query) {
    // No tensor is as long as this, and sums of a few such numbers do not overflow.
    const i64 far = 1ll << 60;
    i64 length = p.lengths ? larger(p.lengths[batch], 0ll) : p.past + p.queries, ahead = query - p.queries;
    i64 end = p.lengths ? smaller(p.covered, length) : p.covered;
    if (p.pads_queries) length = larger(length, p.queries);
    if (p.forwards >= 0) end = larger(smaller(end, smaller(length, far) + ahead + smaller(p.forwards, far) + 1), 0ll);
    i64 start = p.backwards < 0 ? 0 : larger(length - p.backwards, -far) + ahead;
    return {smaller(larger(start, 0ll), end), end};
}

// A block's work: some queries of one head, a slice of their results, and a part of the keys.
struct Item {
    i64 batch, head, query, column, part;
    Span keys;
};

__device__ __forceinline__ i64 groups_of(i64 count, i64 len) { return (count + len - 1) / len; }

__device__ __forceinline__ i64 item_count(const Problem& p, int rows) {
    return p.batches * p.heads * groups_of(p.queries, rows) * groups_of(p.values.len, SLICE) * p.parts;
}

// Takes the last digit off a number.
__device__ __forceinline__ i64 pop(i64& number, i64 base) {
    i64 rest = number / base, digit = number - rest * base;
    number = rest;
    return digit;
}

__device__ __forceinline__ Item item_at(const Problem& p, i64 number, int rows) {
    Item item;
    item.part = pop(number, p.parts);
    item.column = pop(number, groups_of(p.values.len, SLICE)) * SLICE;
    item.head = pop(number, p.heads);
    item.batch = pop(number, p.batches);
    // Under a causal mask the last queries have the most work, so they start first.
    item.query = (groups_of(p.queries, rows) - 1 - number) * rows;
    i64 start = visible_keys(p, item.batch, item.query).start / KEY_GRAIN * KEY_GRAIN;
    i64 end = visible_keys(p, item.batch, smaller(item.query + rows, p.queries) - 1).end;
    end = smaller(groups_of(larger(end, start + 1), KEY_GRAIN) * KEY_GRAIN, p.keys.rows);
    item.keys = {larger(start, item.part * p.part_len), smaller(end, (item.part + 1) * p.part_len)};
    return item;
}

__device__ __forceinline__ float scale_of(const Problem& p) {
    float scale = 1;
    for (int step = 0; step < p.factors; step++) scale *= p.steps[step].number();
    return scale;
}

// Scaling first keeps a sum in range whose unscaled terms are not.
__device__ __forceinline__ Floats scaled_query(const Problem& p, const Item& item, i64 query, i64 column, float scale) {
    i64 count = query < p.queries ? p.keys.len - column : 0;
    Floats four = load_four(p.query.at<float>(item.batch, item.head, query, column), count);
    FOR_FOUR(n) four[n] = n < count ? four[n] * scale : 0;
    return four;
}

__device__ __forceinline__ float add_products(float sum, const Floats& a, const Floats& b) {
    FOR_FOUR(n) sum = fmaf(a[n], b[n], sum);
    return sum;
}

// Applies the steps before `end` to a query's scores for four keys that lie `apart`. Masks are read only within `seen`.
__device__ __forceinline__ void take_steps(const Problem& p, i64 end, const Item& item, i64 query, i64 key, int apart,
                                           Span seen, Floats& scores) {
    ROLLED_FOR(i64 index = p.factors; index < end; index++) {
        const Step& step = p.steps[index];
        float number = step.number();
        if (step.kind == CAP) {
            FOR_FOUR(n) scores[n] = number * tanhf(scores[n] * (1 / number));
        } else if (step.kind < ADD) {
            FOR_FOUR(n) scores[n] *= number;
        } else {
            i64 count = groups_of(seen.end - key, apart), stride = apart * step.mask.by_column;
            if (step.kind == ADD) {
                Floats terms = load_four(step.mask.at<float>(item.batch, item.head, query, key), count, stride);
                FOR_FOUR(n) scores[n] += terms[n];
            } else {
                auto flags = load_four(step.mask.at<unsigned char>(item.batch, item.head, query, key), count, stride);
                FOR_FOUR(n) scores[n] = flags[n] == (step.kind == FILL_WHERE_TRUE) ? number : scores[n];
            }
        }
    }
}

// Takes all the steps, and hides the keys that the query does not see.
__device__ __forceinline__ void mask_scores(const Problem& p, const Item& item, i64 query, i64 key, int apart,
                                            Floats& scores) {
    Span seen = query < p.queries ? visible_keys(p, item.batch, query) : Span{0, 0};
    take_steps(p, p.step_count, item, query, key, apart, seen, scores);
    FOR_FOUR(n) scores[n] = seen.start <= key + n * apart && key + n * apart < seen.end ? scores[n] : -infinity();
}

template <class Combine> __device__ __forceinline__ float across_team(float value, Combine combine) {
    for (int lanes = LANES / 2; lanes > 0; lanes /= 2) value = combine(value, __shfl_xor_sync(~0u, value, lanes));
    return value;
}

// The weight of a score if `top` is the largest. Scores that are all minus infinity weigh nothing.
__device__ __forceinline__ float weight_of(float score, float top) {
    return expf(score - (top == -infinity() ? 0 : top));
}

// A NaN goes into a query's total and not into its sums, so that those can still be multiplied by zero.
__device__ __forceinline__ float defined(float weight) { return weight == weight ? weight : 0; }

// A softmax of the scores so far.
struct Running {
    float top = -infinity(), total = 0;

    // Turns scores, of which none is over `highest`, into weights. Gives what the earlier sums are to be multiplied by.
    __device__ float absorb(Floats& scores, float highest) {
        highest = fmaxf(top, highest);
        float fade = weight_of(top, highest), added = 0;
        FOR_FOUR(n) {
            float weight = weight_of(scores[n], highest);
            added += weight;
            scores[n] = defined(weight);
        }
        top = highest;
        total = fmaf(total, fade, added);
        return defined(fade);
    }

    // What turns weights into probabilities.
    __device__ float factor(i64 zeroed) const {
        bool is_zero = zeroed == UNDEFINED_ROWS ? !(total > 0) : zeroed == MASKED_ROWS && top == -infinity();
        return is_zero ? 0 : 1 / total;
    }
};

__device__ __forceinline__ float highest_of(const Floats& four) {
    return fmaxf(fmaxf(four[0], four[1]), fmaxf(four[2], four[3]));
}

__device__ __forceinline__ void add_weighted(Floats& sums, float weight, const Floats& values) {
    FOR_FOUR(n) sums[n] = fmaf(weight, values[n], sums[n]);
}

// A part's largest score and total, which its sums follow. Rows count the queries of all heads.
__device__ __forceinline__ float* partial_of(const Problem& p, i64 row, i64 part) {
    return p.partial + (row * p.parts + part) * (2 + p.values.len);
}

__device__ __forceinline__ void give(const Problem& p, const Item& item, i64 query, i64 column, Running running,
                                     Floats sums) {
    if (query >= p.queries) return;
    if (p.parts == 1) {
        FOR_FOUR(n) sums[n] *= running.factor(p.zeroed);
        return store_four(p.result.at<float>(item.batch, item.head, query, column), sums, p.values.len - column);
    }
    float* partial = partial_of(p, (item.batch * p.heads + item.head) * p.queries + query, item.part);
    if (column == 0) partial[0] = running.top, partial[1] = running.total;
    store_four(partial + 2 + column, sums, p.values.len - column);
}

// No block reads what this writes, so it needs no kernel of its own. The last blocks, which have no queries, go first.
__device__ __forceinline__ void join_to_past(const Sequence& all) {
    const Strided& whole = all.joined.whole;
    if (!whole.start) return;
    const i64 fours = groups_of(all.len, 4), kept = all.past.pages.stride ? all.past_rows : 0, rows = all.rows - kept;
    const i64 first = (i64)(gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x, threads = (i64)gridDim.x * blockDim.x;
    ROLLED_FOR(i64 i = first; i < all.batches * all.heads * rows * fours; i += threads) {
        i64 batch = i, column = 4 * pop(batch, fours), row = kept + pop(batch, rows), head = pop(batch, all.heads);
        const Floats four = all.read(batch, head, row, column);
        if (!all.joined.pages.stride) {
            store_four(whole.at<float>(batch, head, row, column), four, all.len - column, whole.by_column);
        } else if (float* features = all.joined.pages.find_fresh(batch, head, row, all.heads, all.len)) {
            store_four(features + column, four, all.len - column);
        }
    }
}

// A thread's share of a tile of 64 keys or values by 64 features. It is asked for while the tile before is in use.
struct Ahead {
    Floats fours[4];

    __device__ void fetch(const Sequence& from, i64 batch, i64 head, i64 key, i64 column) {
        int lane = threadIdx.x % LANES, team = threadIdx.x / LANES;
        FOR_FOUR(n) fours[n] = from.read(batch, head, key + team + n * LANES, column + 4 * lane);
    }

    // Each row is shuffled by its number, so that a team's lanes meet in no bank of shared memory, whether they read along
    // a row or down a column. Padding would not fit.
    __device__ void fill(Floats (*tile)[LANES]) const {
        int lane = threadIdx.x % LANES, team = threadIdx.x / LANES;
        __syncthreads();
        FOR_FOUR(n) tile[team + n * LANES][lane ^ team] = fours[n];
        __syncthreads();
    }
};

// For many queries. A block passes 64 keys at a time through shared memory, and each team has ROWS queries.
template <int ROWS> __device__ __forceinline__ void attend_in_tiles(const Problem& p) {
    __shared__ Floats queries[TILE_TEAMS * ROWS][LANES], weights[TILE_TEAMS * ROWS][LANES], tile[CHUNK][LANES];
    const int lane = threadIdx.x % LANES, own = threadIdx.x / LANES * ROWS;
    const float scale = scale_of(p);
    const i64 items = item_count(p, TILE_TEAMS * ROWS);
    FOR_EACH_ROW(number, items) {
        const Item item = item_at(p, number, TILE_TEAMS * ROWS);
        const i64 source = item.head / p.group, query = item.query + own;
        Running running[ROWS];
        Floats sums[ROWS][CHUNKS] = {};
        Ahead ahead;
        ahead.fetch(p.keys, item.batch, source, item.keys.start, 0);
        ROLLED_FOR(i64 key = item.keys.start; key < item.keys.end; key += CHUNK) {
            Floats scores[ROWS] = {};
            ROLLED_FOR(i64 column = 0; column < p.keys.len; column += CHUNK) {
                if (p.keys.len > CHUNK || key == item.keys.start) {
                    // Only a team's own lanes read its queries.
                    __syncwarp();
                    UNROLLED(r, ROWS) queries[own + r][lane] = scaled_query(p, item, query + r, column + 4 * lane, scale);
                }
                ahead.fill(tile);
                const bool has_more = column + CHUNK < p.keys.len;
                ahead.fetch(has_more ? p.keys : p.values, item.batch, source, key, has_more ? column + CHUNK : item.column);
                const int fours = (int)smaller(groups_of(p.keys.len - column, 4), (i64)LANES);
                _Pragma("unroll 2") for (int four = 0; four < fours; four++) {
                    Floats keys[4];
                    FOR_FOUR(n) keys[n] = tile[lane + n * LANES][four ^ lane];
                    UNROLLED(r, ROWS) {
                        Floats features = queries[own + r][four];
                        FOR_FOUR(n) scores[r][n] = add_products(scores[r][n], features, keys[n]);
                    }
                }
            }
            float fades[ROWS];
            UNROLLED(r, ROWS) {
                mask_scores(p, item, query + r, key + lane, LANES, scores[r]);
                fades[r] = running[r].absorb(scores[r], across_team(highest_of(scores[r]), Larger()));
                weights[own + r][lane] = scores[r];
            }
            UNROLLED(chunk, CHUNKS) {
                const i64 column = item.column + chunk * CHUNK;
                if (column >= p.values.len) continue;
                ahead.fill(tile);
                if (chunk + 1 < CHUNKS && column + CHUNK < p.values.len) {
                    ahead.fetch(p.values, item.batch, source, key, column + CHUNK);
                } else if (key + CHUNK < item.keys.end) {
                    ahead.fetch(p.keys, item.batch, source, key + CHUNK, 0);
                }
                // A tile has sums of its own, so that a long row loses little to rounding.
                Floats added[ROWS] = {};
                _Pragma("unroll 2") for (int other = 0; other < LANES; other++) {
                    Floats values[4];
                    FOR_FOUR(n) values[n] = tile[other + n * LANES][lane ^ other];
                    UNROLLED(r, ROWS) {
                        Floats four = weights[own + r][other];
                        FOR_FOUR(n) add_weighted(added[r], four[n], values[n]);
                    }
                }
                UNROLLED(r, ROWS) {
                    add_weighted(added[r], fades[r], sums[r][chunk]);
                    sums[r][chunk] = added[r];
                }
            }
        }
        UNROLLED(r, ROWS) {
            running[r].total = across_team(running[r].total, Plus());
            UNROLLED(chunk, CHUNKS) {
                give(p, item, query + r, item.column + chunk * CHUNK + 4 * lane, running[r], sums[r][chunk]);
            }
        }
    }
    join_to_past(p.keys);
    join_to_past(p.values);
}

extern "C" __launch_bounds__(TILE_TEAMS * LANES) __global__ void attend_by_16(Problem p) { attend_in_tiles<1>(p); }
extern "C" __launch_bounds__(TILE_TEAMS * LANES) __global__ void attend_by_64(Problem p) { attend_in_tiles<4>(p); }

// For a few queries, as in decoding. A block has one, and its teams share out the keys and read them where they lie.
extern "C" __launch_bounds__(ROW_TEAMS * LANES) __global__ void attend_by_1(Problem p) {
    __shared__ Floats team_sums[ROW_TEAMS][CHUNKS * LANES];
    __shared__ float tops[ROW_TEAMS], totals[ROW_TEAMS];
    const int lane = threadIdx.x % LANES, team = threadIdx.x / LANES;
    const float scale = scale_of(p);
    const i64 items = item_count(p, 1);
    FOR_EACH_ROW(number, items) {
        const Item item = item_at(p, number, 1);
        const i64 source = item.head / p.group;
        Running running;
        Floats sums[CHUNKS] = {};
        for (i64 first = item.keys.start; first < item.keys.end; first += KEY_GRAIN) {
            const i64 key = first + team;
            Floats scores = {};
            for (i64 column = 4 * lane; column < p.keys.len; column += CHUNK) {
                Floats features = scaled_query(p, item, item.query, column, scale), keys[4];
                FOR_FOUR(n) keys[n] = p.keys.read(item.batch, source, key + n * ROW_TEAMS, column);
                FOR_FOUR(n) scores[n] = add_products(scores[n], features, keys[n]);
            }
            FOR_FOUR(n) scores[n] = across_team(scores[n], Plus());
            mask_scores(p, item, item.query, key, ROW_TEAMS, scores);
            float fade = running.absorb(scores, highest_of(scores));
            UNROLLED(chunk, CHUNKS) {
                const i64 column = item.column + chunk * CHUNK + 4 * lane;
                if (column >= p.values.len) continue;
                Floats values[4];
                FOR_FOUR(n) values[n] = p.values.read(item.batch, source, key + n * ROW_TEAMS, column);
                FOR_FOUR(n) sums[chunk][n] *= fade;
                FOR_FOUR(n) add_weighted(sums[chunk], scores[n], values[n]);
            }
        }
        UNROLLED(chunk, CHUNKS) team_sums[team][chunk * LANES + lane] = sums[chunk];
        if (lane == 0) tops[team] = running.top, totals[team] = running.total;
        __syncthreads();
        if (threadIdx.x < CHUNKS * LANES) {
            Running all;
            Floats all_sums = {};
            for (int other = 0; other < ROW_TEAMS; other++) all.top = fmaxf(all.top, tops[other]);
            for (int other = 0; other < ROW_TEAMS; other++) {
                float fade = weight_of(tops[other], all.top);
                all.total = fmaf(totals[other], fade, all.total);
                add_weighted(all_sums, defined(fade), team_sums[other][threadIdx.x]);
            }
            give(p, item, item.query, item.column + 4 * threadIdx.x, all, all_sums);
        }
        __syncthreads();
    }
    join_to_past(p.keys);
    join_to_past(p.values);
}

// Joins the parts of the keys, in their order and in doubles.
extern "C" __global__ void join_attended(Problem p) {
    FOR_EACH(i, p.batches * p.heads * p.queries * p.values.len) {
        i64 row = i, column = pop(row, p.values.len), batch = row, query = pop(batch, p.queries);
        i64 head = pop(batch, p.heads);
        Running all;
        double total = 0, sum = 0;
        for (i64 part = 0; part < p.parts; part++) all.top = fmaxf(all.top, partial_of(p, row, part)[0]);
        for (i64 part = 0; part < p.parts; part++) {
            const float* partial = partial_of(p, row, part);
            float fade = weight_of(partial[0], all.top);
            total += (double)fade * partial[1];
            sum += (double)defined(fade) * partial[2 + column];
        }
        all.total = (float)total;
        *p.result.at<float>(batch, head, query, column) = (float)(sum * all.factor(p.zeroed));
    }
}

enum Stage { STEPPED, MASKED, PROBABILITIES };

// For a net that asks for the scores themselves. If the stage is STEPPED, they are those before step `end`.
extern "C" __global__ void write_scores(float* all_y, Problem p, int stage, i64 end) {
    const float scale = scale_of(p);
    const i64 len = p.keys.rows;
    FOR_EACH_ROW(row, p.batches * p.heads * p.queries) {
        Item item = {row};
        item.query = pop(item.batch, p.queries);
        item.head = pop(item.batch, p.heads);
        float* y = all_y + row * len;
        Running running;
        FOR_EACH_FOUR_IN_ROW(key, len) {
            Floats scores = {};
            for (i64 column = 0; column < p.keys.len; column += 4) {
                Floats features = scaled_query(p, item, item.query, column, scale);
                FOR_FOUR(n) {
                    Floats keys = p.keys.read(item.batch, item.head / p.group, key + n, column);
                    scores[n] = add_products(scores[n], features, keys);
                }
            }
            if (stage == STEPPED) take_steps(p, end, item, item.query, key, 1, Span{0, 0}, scores);
            if (stage != STEPPED) mask_scores(p, item, item.query, key, 1, scores);
            running.top = fmaxf(running.top, highest_of(scores));
            store_four(y + key, scores, len - key);
        }
        if (stage != PROBABILITIES) continue;
        running.top = across_block(running.top, Larger());
        double total = 0;
        visit_row(y, len, 1, [&](float score, i64) { total += weight_of(score, running.top); });
        running.total = (float)across_block(total, Plus());
        float factor = running.factor(p.zeroed);
        map_row(y, y, len, 1, [&](float score, i64) { return defined(weight_of(score, running.top)) * factor; });
    }
}
