// Zen 4 and later, and Xeons with BF16. EMULATE_BF16 lets the tests run this tier without them.
#ifdef __x86_64__
#ifdef EMULATE_BF16
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"
#else
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma,f16c,avx512bf16"
#endif
#define LANES 16
#define HAS_BF16_DOT 1
#define TIER avx512_bf16_ops
#include "tier.h"
#endif
