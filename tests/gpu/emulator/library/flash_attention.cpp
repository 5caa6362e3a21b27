// The way into AITER's launcher of flash attention. Its own needs a ROCm build of torch.
#include "mha_fwd.h"

struct Operand {
    void *start;
    int tokens, heads, width, token_stride, head_stride;
};

extern "C" bool flash_attention(Operand q, Operand k, Operand v, Operand out, void *log_masses,
                                void *query_start, void *key_start, int sequences, float scale,
                                bool causal, int rounding) {
    aiter::mha_fwd_args args{};
    args.use_asm_v3 = args.is_group_mode = true;
    args.data_type = "bf16", args.how_v3_bf16_cvt = rounding;
    args.q_ptr = q.start, args.k_ptr = k.start, args.v_ptr = v.start, args.o_ptr = out.start;
    args.has_lse = args.lse_ptr = log_masses, args.nhead_stride_lse = log_masses ? q.tokens : 0;
    args.seqstart_q_ptr = query_start, args.seqstart_k_ptr = key_start, args.batch = sequences;
    args.seqlen_q = q.tokens, args.seqlen_k = k.tokens;
    args.hdim_q = q.width, args.hdim_v = v.width, args.nhead_q = q.heads, args.nhead_k = k.heads;
    args.stride_q = q.token_stride, args.nhead_stride_q = q.head_stride;
    args.stride_k = k.token_stride, args.nhead_stride_k = k.head_stride;
    args.stride_v = v.token_stride, args.nhead_stride_v = v.head_stride;
    args.stride_o = out.token_stride, args.nhead_stride_o = out.head_stride;
    args.scale_s = scale;
    args.mask_type = causal ? 2 : 0;  // aligned at the bottom right
    args.window_size_left = -1, args.window_size_right = causal ? 0 : -1;
    return aiter::fmha_fwd_v3(args, {}) >= 0;
}
