// What `sample` of rollout/sampler.py computes, without a copy of the logits. sampler.py builds it.

#include "c_common.h"

#define STRIP 128
#define LOWEST -80.0f  // Lower log-odds count as no chance. glibc's expf would leave its vectorised path for them.

typedef struct { const float *logits; long width; float peak, scale; } Row;

// Fills in the odds of one strip's tokens, and returns their sum.
static inline float weigh(Row row, long strip, float *odds) {
    long count = MIN(STRIP, row.width - strip * STRIP);
    float sum = 0;
    SIMD(i, count) {
        float own = (row.logits[strip * STRIP + i] - row.peak) * row.scale;
        odds[i] = own < LOWEST ? LOWEST : own;
    }
#pragma omp simd reduction(+ : sum)
    FOR(i, count) sum += odds[i] = expf(odds[i]) * (odds[i] > LOWEST);
    return sum;
}

static double total(const float *odds, long count) {
    double sum = 0;
    FOR(i, count) sum += odds[i];
    return sum;
}

// The place that `uniform` falls into. It then becomes how far into that place it fell.
static long invert(const float *odds, long count, double *uniform) {
    double point = MIN(*uniform > 0 ? *uniform : 0, 1 - 1e-15) * total(odds, count), end = odds[0];
    long place = 0;
    while (end <= point && place + 1 < count) end += odds[++place];
    *uniform = 1 - (end - point) / odds[place];
    return place;
}

void sample(long rows, long width, long stride, long threads, const float *logits, const float *temperatures,
            const double *uniforms, long *tokens, float *logprobs) {
#pragma omp parallel for num_threads(threads)
    FOR(r, rows) {
        const float *x = logits + r * stride;
        long strips = (width + STRIP - 1) / STRIP, token = 0;
        float peak = -__builtin_inff(), sums[strips], odds[STRIP];
#pragma omp simd reduction(max : peak)
        FOR(i, width) peak = x[i] > peak ? x[i] : peak;
        Row row = {x, width, peak, temperatures[r] > 0 ? 1 / temperatures[r] : 1};
        FOR(strip, strips) sums[strip] = weigh(row, strip, odds);
        if (temperatures[r] > 0) {
            double uniform = uniforms[r];
            long strip = invert(sums, strips, &uniform);
            weigh(row, strip, odds);
            token = strip * STRIP + invert(odds, MIN(STRIP, width - strip * STRIP), &uniform);
        } else
            while (x[token] != peak && token + 1 < width) token++;
        tokens[r] = token;
        logprobs[r] = (x[token] - peak) * row.scale - __builtin_log(total(sums, strips));
    }
}
