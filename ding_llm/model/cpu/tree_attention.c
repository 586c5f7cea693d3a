// Attention over a prefix tree in fp32, forward and backward. tree_attention.py builds it and lays out the arguments.
// The build defines LANES and HEAD_SIZE.
//
// A tile is COLUMNS queries of one key head, one in each lane. It meets its keys a chunk at a time.

#include "c_common.h"

#define WIDE (LANES / 4)  // Vectors in a row of a tile. The sums of PANEL such rows fill half the registers.
#define PANEL 4
#define COLUMNS (WIDE * LANES)
#define KEYS 64
#define LOWEST -60.0f  // Lower log-odds count as no chance. They would lead to denormals, and off expf's fast path.
#define ALIGNED __attribute__((aligned(64)))
_Static_assert(HEAD_SIZE % COLUMNS == 0, "A head must be whole rows of a tile.");

typedef float Head[HEAD_SIZE], Line[COLUMNS];

typedef struct {
    long queries, keys, heads, kv_heads, window, threads, parts;  // The queries are those of the last nodes.
    float scale;
    const int *end, *positions;  // As in PrefixTree.
    Head *query, *key, *value, *output;
    float *log_totals;
    Head *d_output, *d_query, *d_key, *d_value;  // The last two have `parts` copies, so that no two threads share one.
} Call;

typedef struct {
    int nodes[COLUMNS], positions[COLUMNS];  // An idle column has the node -1, which sees nothing.
    long places[COLUMNS], count, kv, next_key, least_position;
} Tile;

typedef struct { Head key[KEYS], value[KEYS]; int nodes[KEYS]; long count; } ALIGNED Chunk;

INLINE void put(Head to, int adds, const Head from, float scale) {
    UNROLL(i, HEAD_SIZE / LANES) {
        Vector *own = (Vector *)to + i, scaled = ((Vector *)from)[i] * scale;
        *own = adds ? *own + scaled : scaled;
    }
}

// out[rows][width] = a[rows][depth] @ b[depth][width], or += that. An element of `a` is a[row * down + k * across].
INLINE void multiply(float *out, int adds, const float *a, long down, long across, const float *b, long rows,
                     long depth, long width) {
    for (long column = 0; column < width; column += COLUMNS)
        for (long row = 0; row < rows; row += PANEL) {
            Vector sums[PANEL][WIDE] = {0};
            FOR(k, depth) UNROLL(n, PANEL) UNROLL(w, WIDE)
                sums[n][w] += a[(row + n) * down + k * across] * ((Vector *)(b + k * width + column))[w];
            UNROLL(n, PANEL) UNROLL(w, WIDE) {
                Vector *to = (Vector *)(out + (row + n) * width + column) + w;
                *to = adds ? *to + sums[n][w] : sums[n][w];
            }
        }
}

// The dot product of each key with each query. A last panel is filled up with leftovers, which nothing reads.
static void pair(Line *out, Head *of_keys, Line *of_queries, long keys) {
    multiply(*out, 0, *of_keys, HEAD_SIZE, 1, *of_queries, keys, HEAD_SIZE, COLUMNS);
}

static void add_over_keys(Line *out, Head *of_keys, Line *weights, long keys) {
    multiply(*out, 1, *of_keys, 1, HEAD_SIZE, *weights, HEAD_SIZE, keys, COLUMNS);
}

static void add_over_queries(const Call *c, Head *out, const Chunk *chunk, Head *of_queries, Line *weights) {
    Head sums[KEYS] ALIGNED;
    multiply(*sums, 0, *weights, COLUMNS, 1, *of_queries, chunk->count, COLUMNS, HEAD_SIZE);
    FOR(j, chunk->count) put(out[chunk->nodes[j] * c->kv_heads], 1, sums[j], 1);
}

static long tiles(const Call *c) { return (c->queries * (c->heads / c->kv_heads) + COLUMNS - 1) / COLUMNS; }

// The heads that share a key head lie side by side, so a tile spans few nodes, and few of its pairs are masked.
static Tile tile_at(const Call *c, long index, long kv) {
    long share = c->heads / c->kv_heads;
    Tile t = {.count = MIN(COLUMNS, c->queries * share - index * COLUMNS), .kv = kv, .least_position = c->keys};
    FOR(q, COLUMNS) t.nodes[q] = -1;
    FOR(q, t.count) {
        long row = (index * COLUMNS + q) / share;
        t.places[q] = row * c->heads + kv * share + (index * COLUMNS + q) % share;
        t.nodes[q] = c->keys - c->queries + row;
        t.positions[q] = c->positions[t.nodes[q]];
        t.least_position = MIN(t.least_position, t.positions[q]);
    }
    return t;
}

static void load(const Tile *t, Head *from, float scale, Head *rows, Line *columns) {
    FOR(q, COLUMNS) put(rows[q], 0, from[t->places[q]], scale);
    FOR(i, HEAD_SIZE) FOR(q, COLUMNS) columns[i][q] = rows[q][i];
}

// Gathers the next keys that some query of the tile may see, and says how many.
static long next_chunk(const Call *c, Tile *t, Chunk *chunk) {
    long count = 0, j = t->next_key;
    for (; count < KEYS && j <= t->nodes[t->count - 1]; j++)
        if (c->end[j] > t->nodes[0] && t->least_position - c->positions[j] < c->window) {
            put(chunk->key[count], 0, c->key[j * c->kv_heads + t->kv], 1);
            put(chunk->value[count], 0, c->value[j * c->kv_heads + t->kv], 1);
            chunk->nodes[count++] = j;
        }
    t->next_key = j;
    return chunk->count = count;
}

static void score(const Call *c, const Tile *t, Chunk *chunk, Line *query, Line *scores) {
    pair(scores, chunk->key, query, chunk->count);
    FOR(j, chunk->count) {
        int node = chunk->nodes[j], end = c->end[node], beyond = c->positions[node] + c->window;
        SIMD(q, COLUMNS) {
            int sees = (node <= t->nodes[q]) & (t->nodes[q] < end) & (t->positions[q] < beyond);
            scores[j][q] = sees ? scores[j][q] : -__builtin_inff();
        }
    }
}

// x = exp(x - base).
static void to_odds(Line *x, const Line base, long count) {
    FOR(j, count) SIMD(q, COLUMNS) x[j][q] = MAX(LOWEST, x[j][q] - base[q]);
    FOR(j, count) SIMD(q, COLUMNS) x[j][q] = expf(x[j][q]) * (x[j][q] > LOWEST);
}

// Sums so far shrink whenever a higher score turns up.
static void forward_tile(const Call *c, Tile t) {
    Head rows[COLUMNS] ALIGNED;
    Line query[HEAD_SIZE] ALIGNED, mixed[HEAD_SIZE] ALIGNED = {0}, odds[KEYS] ALIGNED = {0}, peak, total = {0}, shrink;
    Chunk chunk = {0};
    load(&t, c->query, c->scale, rows, query);
    FOR(q, COLUMNS) peak[q] = -__FLT_MAX__;
    while (next_chunk(c, &t, &chunk)) {
        score(c, &t, &chunk, query, odds);
        SIMD(q, COLUMNS) shrink[q] = peak[q];
        FOR(j, chunk.count) SIMD(q, COLUMNS) peak[q] = MAX(odds[j][q], peak[q]);
        to_odds(&shrink, peak, 1);
        to_odds(odds, peak, chunk.count);
        SIMD(q, COLUMNS) total[q] *= shrink[q];
        FOR(j, chunk.count) SIMD(q, COLUMNS) total[q] += odds[j][q];
        FOR(i, HEAD_SIZE) SIMD(q, COLUMNS) mixed[i][q] *= shrink[q];
        add_over_keys(mixed, chunk.value, odds, chunk.count);
    }
    FOR(i, HEAD_SIZE) SIMD(q, COLUMNS) mixed[i][q] /= total[q];
    FOR(q, t.count) {
        FOR(i, HEAD_SIZE) c->output[t.places[q]][i] = mixed[i][q];
        c->log_totals[t.places[q]] = peak[q] + __builtin_logf(total[q]);
    }
}

static void backward_tile(const Call *c, Tile t, long part) {
    Head query_rows[COLUMNS] ALIGNED, grad_rows[COLUMNS] ALIGNED;
    Line query[HEAD_SIZE] ALIGNED, grad[HEAD_SIZE] ALIGNED, d_query[HEAD_SIZE] ALIGNED = {0};
    Line odds[KEYS] ALIGNED = {0}, d_scores[KEYS] ALIGNED = {0}, log_total, mean;
    Chunk chunk = {0};
    long own = part * c->keys * c->kv_heads + t.kv;
    load(&t, c->query, c->scale, query_rows, query);
    load(&t, c->d_output, 1, grad_rows, grad);
    FOR(q, COLUMNS) {
        float sum = 0, *output = c->output[t.places[q]];
#pragma omp simd reduction(+ : sum)
        FOR(i, HEAD_SIZE) sum += grad_rows[q][i] * output[i];
        mean[q] = sum, log_total[q] = c->log_totals[t.places[q]];
    }
    while (next_chunk(c, &t, &chunk)) {
        score(c, &t, &chunk, query, odds);
        to_odds(odds, log_total, chunk.count);
        add_over_queries(c, c->d_value + own, &chunk, grad_rows, odds);
        pair(d_scores, chunk.value, grad, chunk.count);
        FOR(j, chunk.count) SIMD(q, COLUMNS) d_scores[j][q] = odds[j][q] * (d_scores[j][q] - mean[q]);
        add_over_queries(c, c->d_key + own, &chunk, query_rows, d_scores);
        add_over_keys(d_query, chunk.key, d_scores, chunk.count);
    }
    FOR(q, t.count) FOR(i, HEAD_SIZE) c->d_query[t.places[q]][i] = d_query[i][q] * c->scale;
}

void forward(const Call *c) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(c->threads)
    FOR(kv, c->kv_heads) FOR(index, tiles(c)) forward_tile(c, tile_at(c, index, kv));
}

void backward(const Call *c) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(c->threads)
    FOR(kv, c->kv_heads) FOR(part, c->parts)
        for (long index = part; index < tiles(c); index += c->parts) backward_tile(c, tile_at(c, index, kv), part);
}
