// What FusedLayers computes, in fp32, for rows of one token each. layers.py builds it and lays out the arguments.
// The build defines LANES, HEADS, KV_HEADS, HEAD_SIZE and ROW_GAP.
//
// A Vector holds one feature of a group of LANES rows, and activations are [groups][features] of them.

#include "c_common.h"

#define QKV ((HEADS + 2 * KV_HEADS) * HEAD_SIZE)
#define SHARE (HEADS / KV_HEADS)
// Rows of a weight at a time. The sums of 6 fill AVX2's registers, and no more than 8 fit one set of the L1 cache.
#define PANEL (LANES == 16 ? 8 : 6)
#define KEYS 64  // Scored at a time.
#define SUMS 8   // Under way at a time, so that none waits for its last addition.
#define EACH_LANE SIMD(lane, LANES)

typedef Vector Head[HEAD_SIZE / LANES];  // Of a single row, as in the cache.
typedef Head Slot[2][KV_HEADS];          // A token's keys and values.

typedef struct { const float *weight, *bias; long outputs, inputs; } Linear;
typedef struct { const float *weight; float eps; } Norm;
typedef struct { Norm first, second, q_norm, k_norm; Linear qkv, out, gate, up, down; float scale; long window; } Layer;
typedef struct {
    long rows, groups, threads, longest;
    const long *slots, *starts;  // Row r has the slots from slots[starts[r]] on. The last is for its own token.
    const long *common;          // How many of them all rows of a group begin with.
    const Vector *cos, *sin;
    Vector *x, *normed, *qkv, *mixed, *wide, *peaks, *totals;
} Pass;

// What becomes of a product: out = it, out += it, out = silu(out) * it, or out = it as floats [rows][features].
typedef enum { SET, ADD, GATE, BY_ROWS } Store;

// `groups` is a constant in each copy of this, so that all sums stay in registers.
INLINE void multiply(const Vector *x, Linear w, long first, long groups, Vector *result) {
    Vector sums[2 * PANEL] = {0};
    const float *weights[PANEL];
    UNROLL(n, PANEL) weights[n] = w.weight + MIN(first + n, w.outputs - 1) * w.inputs;
    FOR(k, w.inputs) {
        __builtin_prefetch(weights[0] + PANEL * (2 * w.inputs + k), 0, 2);  // The panel after the next.
        UNROLL(n, PANEL) UNROLL(g, groups) sums[g * PANEL + n] += weights[n][k] * x[g * w.inputs + k];
    }
    UNROLL(i, groups * PANEL) result[i] = sums[i];
}

static inline void keep(Vector sum, Linear w, long group, long feature, Vector *out, Store store) {
    Vector *to = out + group * w.outputs + feature;
    if (w.bias) sum += w.bias[feature];
    if (store == GATE) {
        float *gate = (float *)to;
        EACH_LANE gate[lane] /= 1 + expf(-gate[lane]);
    }
    if (store == BY_ROWS)
        FOR(lane, LANES) ((float *)out)[(group * LANES + lane) * (w.outputs + ROW_GAP) + feature] = sum[lane];
    else
        *to = store == SET ? sum : store == ADD ? *to + sum : *to * sum;
}

static void product(const Pass *p, const Vector *x, Linear w, Vector *out, Store store) {
#pragma omp for schedule(guided, 4)
    for (long first = 0; first < w.outputs; first += PANEL)
        for (long group = 0; group < p->groups; group += 2) {
            Vector sums[2 * PANEL];
            if (group + 1 < p->groups)
                multiply(x + group * w.inputs, w, first, 2, sums);
            else
                multiply(x + group * w.inputs, w, first, 1, sums);
            FOR(g, MIN(2, p->groups - group))
                FOR(n, MIN(PANEL, w.outputs - first)) keep(sums[g * PANEL + n], w, group + g, first + n, out, store);
        }
}

static void rms_norm(const Vector *x, Norm norm, long size, Vector *out) {
    Vector squares = {0}, scale = {0};
    FOR(i, size) squares += x[i] * x[i];
    FOR(lane, LANES) scale[lane] = 1 / __builtin_sqrtf(squares[lane] / size + norm.eps);
    FOR(i, size) out[i] = x[i] * scale * norm.weight[i];
}

static void product_of_normed(const Pass *p, Norm norm, Linear w, Vector *out, Store store) {
#pragma omp for
    FOR(g, p->groups) rms_norm(p->x + g * w.inputs, norm, w.inputs, p->normed + g * w.inputs);
    product(p, p->normed, w, out, store);
}

// Gives queries and keys their positions, and puts keys and values into the cache.
static void place(const Pass *p, const Layer *layer, Slot *cache, long group, long head) {
    Vector *x = p->qkv + group * QKV + head * HEAD_SIZE;
    const Vector *cos = p->cos + group * HEAD_SIZE, *sin = p->sin + group * HEAD_SIZE;
    if (head < HEADS + KV_HEADS) {
        Norm norm = head < HEADS ? layer->q_norm : layer->k_norm;
        if (norm.weight) rms_norm(x, norm, HEAD_SIZE, x);
        FOR(i, HEAD_SIZE / 2) {
            Vector low = x[i], high = x[i + HEAD_SIZE / 2];
            x[i] = low * cos[i] - high * sin[i];
            x[i + HEAD_SIZE / 2] = high * cos[i] + low * sin[i];
        }
    }
    if (head >= HEADS) FOR(lane, MIN(LANES, p->rows - group * LANES)) {
        float *slot = (float *)cache[p->slots[p->starts[group * LANES + lane + 1] - 1]];
        FOR(i, HEAD_SIZE) slot[(head - HEADS) * HEAD_SIZE + i] = x[i][lane];
    }
}

static inline float dot(const Head a, const Head b) {
    typedef float Four __attribute__((vector_size(16)));
    union { Vector whole; Four parts[LANES / 4]; } sum = {a[0] * b[0]};
    UNROLL(i, HEAD_SIZE / LANES - 1) sum.whole += a[i + 1] * b[i + 1];
    Four four = sum.parts[0];
    UNROLL(i, LANES / 4 - 1) four += sum.parts[i + 1];
    return (four[0] + four[2]) + (four[1] + four[3]);
}

static inline void prefetch(const Slot slot, long kv) {
    UNROLL(i, HEAD_SIZE / LANES) __builtin_prefetch(slot[0][kv] + i), __builtin_prefetch(slot[1][kv] + i);
}

static inline long common(const Pass *p, const Layer *layer, long group) {
    return layer->window && layer->window < p->longest ? 0 : p->common[group];
}

// One head of a whole group, over its common slots. Sums so far shrink whenever a higher score turns up.
static void attend_together(const Pass *p, const Layer *layer, Slot *cache, long group, long head) {
    const long *slots = p->slots + p->starts[group * LANES];
    const Vector *query = p->qkv + group * QKV + head * HEAD_SIZE;
    Vector *mixed = p->mixed + (group * HEADS + head) * HEAD_SIZE, odds[KEYS];
    float *peak = (float *)(p->peaks + group * HEADS + head), *total = (float *)(p->totals + group * HEADS + head);
    FOR(i, HEAD_SIZE) mixed[i] = (Vector){0};
    FOR(lane, LANES) peak[lane] = -__builtin_inff(), total[lane] = 0;
    for (long left = common(p, layer, group); left > 0; left -= KEYS, slots += KEYS) {
        long count = MIN(KEYS, left), kv = head / SHARE;
        for (long first = 0; first < count; first += SUMS) {
            Vector sums[SUMS] = {0};
            const float *keys[SUMS];
            UNROLL(j, SUMS) {
                keys[j] = (float *)cache[slots[MIN(first + j, count - 1)]][0][kv];
                prefetch(cache[slots[MIN(first + j + SUMS, left - 1)]], kv);
            }
            FOR(i, HEAD_SIZE) UNROLL(j, SUMS) sums[j] += keys[j][i] * query[i];
            UNROLL(j, SUMS) odds[first + j] = sums[j] * layer->scale;
        }
        float highest[LANES], shrink[LANES], (*by_key)[LANES] = (void *)odds;
        FOR(lane, LANES) highest[lane] = peak[lane];
        FOR(j, count) EACH_LANE highest[lane] = MAX(by_key[j][lane], highest[lane]);
        EACH_LANE total[lane] *= shrink[lane] = expf(peak[lane] - highest[lane]), peak[lane] = highest[lane];
        FOR(j, count) EACH_LANE total[lane] += by_key[j][lane] = expf(by_key[j][lane] - highest[lane]);
        for (long first = 0; first < HEAD_SIZE; first += SUMS) {
            Vector sums[SUMS] = {0};
            FOR(j, count) UNROLL(i, SUMS) sums[i] += ((float *)cache[slots[j]][1][kv])[first + i] * odds[j];
            UNROLL(i, SUMS) mixed[first + i] = mixed[first + i] * *(Vector *)shrink + sums[i];
        }
    }
}

// Goes on from there over one row's other slots, for the heads that share the key head `kv`.
static void attend(const Pass *p, const Layer *layer, Slot *cache, long row, long kv) {
    long group = row / LANES, lane = row % LANES, own = kv * SHARE * HEAD_SIZE;
    long length = p->starts[row + 1] - p->starts[row], left = layer->window ? MIN(layer->window, length) : length;
    left -= common(p, layer, group);
    const long *slots = p->slots + p->starts[row + 1] - left;
    Vector *result = p->mixed + group * HEADS * HEAD_SIZE + own;
    Head query[SHARE], mixed[SHARE];
    float peak[SHARE], total[SHARE], odds[SHARE][KEYS];
    FOR(i, SHARE * HEAD_SIZE) ((float *)query)[i] = p->qkv[group * QKV + own + i][lane] * layer->scale;
    FOR(i, SHARE * HEAD_SIZE) ((float *)mixed)[i] = result[i][lane];
    FOR(h, SHARE) {
        peak[h] = p->peaks[group * HEADS + kv * SHARE + h][lane];
        total[h] = p->totals[group * HEADS + kv * SHARE + h][lane];
    }
    for (; left > 0; left -= KEYS, slots += KEYS) {
        long count = MIN(KEYS, left);
        FOR(j, count) {
            prefetch(cache[slots[MIN(j + SUMS, left - 1)]], kv);
            UNROLL(h, SHARE) odds[h][j] = dot(query[h], cache[slots[j]][0][kv]);
        }
        FOR(h, SHARE) {
            float highest = peak[h], sum = 0;
#pragma omp simd reduction(max : highest)
            FOR(j, count) highest = MAX(odds[h][j], highest);
#pragma omp simd reduction(+ : sum)
            FOR(j, count) sum += odds[h][j] = expf(odds[h][j] - highest);
            Head added = {0};
            FOR(j, count) UNROLL(i, HEAD_SIZE / LANES) added[i] += odds[h][j] * cache[slots[j]][1][kv][i];
            float shrink = expf(peak[h] - highest);
            UNROLL(i, HEAD_SIZE / LANES) mixed[h][i] = mixed[h][i] * shrink + added[i];
            total[h] = total[h] * shrink + sum;
            peak[h] = highest;
        }
    }
    FOR(i, SHARE * HEAD_SIZE) result[i][lane] = ((float *)mixed)[i] / total[i / HEAD_SIZE];
}

void run_layer(const Pass *p, const Layer *layer, Slot *cache) {
#pragma omp parallel num_threads(p->threads)
    {
        product_of_normed(p, layer->first, layer->qkv, p->qkv, SET);
#pragma omp for collapse(2)
        FOR(group, p->groups) FOR(head, HEADS + 2 * KV_HEADS) place(p, layer, cache, group, head);
#pragma omp for collapse(2)
        FOR(head, HEADS) FOR(group, p->groups) attend_together(p, layer, cache, group, head);
#pragma omp for collapse(2) schedule(guided, 4)
        FOR(row, p->rows) FOR(kv, KV_HEADS) attend(p, layer, cache, row, kv);
        product(p, p->mixed, layer->out, p->x, ADD);
        product_of_normed(p, layer->second, layer->gate, p->wide, SET);
        product(p, p->normed, layer->up, p->wide, GATE);
        product(p, p->wide, layer->down, p->x, ADD);
    }
}

void run_head(const Pass *p, const Norm *norm, const Linear *head, Vector *logits) {
#pragma omp parallel num_threads(p->threads)
    product_of_normed(p, *norm, *head, logits, BY_ROWS);
}
