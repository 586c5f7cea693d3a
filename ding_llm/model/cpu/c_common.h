// What our C files share. c_build.py puts this folder on their include path, and defines LANES.

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define FOR(i, count) for (long i = 0; i < (count); i++)
#define UNROLL(i, count) _Pragma("GCC unroll 16") FOR(i, count)
#define SIMD(i, count) _Pragma("omp simd") FOR(i, count)
#define INLINE static inline __attribute__((always_inline))

#pragma omp declare simd notinbranch
float expf(float) __attribute__((const));  // glibc's vectorised one.

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
