// Whatever the compiler makes of four-float vectors: NEON on aarch64, SSE2 on x86-64.
#define LANES 4
#define HAS_BF16_DOT 0
#define TIER portable_ops
#include "tier.h"
