// Zen 2 and Zen 3.
#ifdef __x86_64__
#define TARGET "avx2,fma,f16c"
#define LANES 8
#define HAS_BF16_DOT 0
#define TIER avx2_ops
#include "tier.h"
#endif
