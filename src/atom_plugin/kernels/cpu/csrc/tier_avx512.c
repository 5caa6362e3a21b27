// Xeons without BF16.
#ifdef __x86_64__
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"
#define LANES 16
#define HAS_BF16_DOT 0
#define TIER avx512_ops
#include "tier.h"
#endif
