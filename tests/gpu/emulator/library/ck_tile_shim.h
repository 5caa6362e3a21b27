// Takes the place of AITER's header of this name, which has device code that only hipcc compiles.
#pragma once
#include <cassert>
#include <cstdint>
#include <hip/hip_runtime.h>
#include <unordered_map>
#include <vector>

namespace ck_tile {
using index_t = int32_t;

struct stream_config {
    hipStream_t stream_id_;
};

float launch_kernel(const stream_config &config, auto launch) { return launch(config), 0; }
}  // namespace ck_tile
