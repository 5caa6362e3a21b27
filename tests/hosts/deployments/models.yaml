# A config.json for each model of commands.yaml, with only the keys that matter to a dry run.
# `billions` is the number of parameters that its makers publish, and `weights` its narrowest format.
#
# Sizes are those of the published configs. None was at hand for GLM-4.7, Qwen3-Next or the EAGLE-3
# head, nor for any Quark, compressed-tensors or FBGEMM export, so those follow the format and the name.

formats:
  block-fp8: &block-fp8
    {quant_method: fp8, fmt: e4m3, activation_scheme: dynamic, weight_block_size: [128, 128]}
  quark-fp4: &quark-fp4
    weight: &fp4 {dtype: fp4, qscheme: per_group, group_size: 32, scale_format: e8m0, is_dynamic: false, ch_axis: -1}
    input_tensors: {<<: *fp4, is_dynamic: true, scale_calculation_mode: even}
  quark-fp8: &quark-fp8
    weight: {dtype: fp8_e4m3, qscheme: per_channel, ch_axis: 0, is_dynamic: false}
    input_tensors: {dtype: fp8_e4m3, qscheme: per_channel, ch_axis: 1, is_dynamic: true}
  quark: &quark
    quant_method: quark
    export: {kv_cache_group: [], pack_method: reorder, weight_format: real_quantized}
    exclude: [lm_head, "*mlp.gate"]
    layer_quant_config: {}
    layer_type_quant_config: {}
  mxfp4: &mxfp4
    {<<: *quark, global_quant_config: *quark-fp4, exclude: [lm_head, "*mlp.gate", "*self_attn*"]}
  mxfp4-with-fp8-attention: &mxfp4-with-fp8-attention
    {<<: *quark, global_quant_config: *quark-fp4, layer_quant_config: {"*self_attn*": *quark-fp8}}
  kimi-int4: &kimi-int4
    quant_method: compressed-tensors
    format: pack-quantized
    quantization_status: compressed
    config_groups:
      group_0: {targets: [Linear], weights: {type: int, num_bits: 4, strategy: group, group_size: 32, symmetric: true}}
    ignore: [lm_head, "re:.*self_attn.*", "re:.*shared_experts.*", 're:.*mlp\.(gate|up|gate_up|down)_proj.*']
  channel-fp8: &channel-fp8 {<<: *quark, global_quant_config: *quark-fp8}

models:
  llama-3.1-8b:
    billions: 8
    weights: bfloat16
    config: &llama
      architectures: [LlamaForCausalLM]
      model_type: llama
      dtype: bfloat16
      vocab_size: 128256
      hidden_size: 4096
      intermediate_size: 14336
      num_hidden_layers: 32
      num_attention_heads: 32
      num_key_value_heads: 8
      max_position_embeddings: 131072
      rope_theta: 500000.0
      rope_scaling: {rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_max_position_embeddings: 8192}
  llama-3.1-8b-eagle3:
    billions: 0.425
    config:
      {<<: *llama, architectures: [LlamaForCausalLMEagle3], num_hidden_layers: 1, draft_vocab_size: 32000}
  llama-3.1-405b:
    billions: 405
    weights: bfloat16
    config: &llama-405b
      {<<: *llama, hidden_size: 16384, intermediate_size: 53248, num_hidden_layers: 126, num_attention_heads: 128}
  llama-3.1-405b-fbgemm:
    config:
      <<: *llama-405b
      quantization_config: {quant_method: fbgemm_fp8, activation_scale_ub: 1200.0, modules_to_not_convert: [lm_head]}

  qwen3-32b-fp8:
    billions: 32.8
    weights: fp8
    config: &qwen3
      architectures: [Qwen3ForCausalLM]
      model_type: qwen3
      dtype: bfloat16
      vocab_size: 151936
      hidden_size: 5120
      intermediate_size: 25600
      num_hidden_layers: 64
      num_attention_heads: 64
      num_key_value_heads: 8
      head_dim: 128
      max_position_embeddings: 40960
      rope_theta: 1000000.0
      quantization_config: *block-fp8
  qwen3-235b-fp8:
    billions: 235
    weights: fp8
    config:
      <<: *qwen3
      architectures: [Qwen3MoeForCausalLM]
      model_type: qwen3_moe
      hidden_size: 4096
      intermediate_size: 12288
      moe_intermediate_size: 1536
      num_hidden_layers: 94
      num_key_value_heads: 4
      num_experts: 128
      num_experts_per_tok: 8
      norm_topk_prob: true
  qwen3-next-fp8:  # transformers' defaults are its sizes
    billions: 80
    weights: fp8
    config:
      architectures: [Qwen3NextForCausalLM]
      model_type: qwen3_next
      dtype: bfloat16
      max_position_embeddings: 262144
      quantization_config: *block-fp8
  qwen3.5-35b:
    billions: 35
    weights: bfloat16
    config: &qwen35
      architectures: [Qwen3_5MoeForConditionalGeneration]
      model_type: qwen3_5_moe
      vision_config: {depth: 27, hidden_size: 1152, out_hidden_size: 2048}
      text_config: &qwen35-text
        model_type: qwen3_5_moe_text
        dtype: bfloat16
        vocab_size: 248320
        hidden_size: 2048
        num_hidden_layers: 40
        full_attention_interval: 4
        num_attention_heads: 16
        num_key_value_heads: 2
        head_dim: 256
        linear_num_value_heads: 32
        num_experts: 256
        num_experts_per_tok: 8
        moe_intermediate_size: 512
        mtp_num_hidden_layers: 1
        max_position_embeddings: 262144
        rope_parameters: {rope_type: default, rope_theta: 10000000, partial_rotary_factor: 0.25, mrope_interleaved: true, mrope_section: [11, 11, 10]}
  qwen3.5-35b-fp8:
    billions: 35
    weights: fp8
    config: {<<: *qwen35, quantization_config: *block-fp8}
  qwen3.5-35b-channel-fp8:
    billions: 35
    weights: fp8
    config: {<<: *qwen35, quantization_config: *channel-fp8}
  qwen3.5-397b:
    config: &qwen35-397b
      <<: *qwen35
      vision_config: {depth: 27, hidden_size: 1152, out_hidden_size: 4096}
      text_config:
        <<: *qwen35-text
        hidden_size: 4096
        num_hidden_layers: 60
        num_attention_heads: 32
        linear_num_value_heads: 64
        num_experts: 512
        num_experts_per_tok: 10
        moe_intermediate_size: 1024
        shared_expert_intermediate_size: 1024
  qwen3.5-397b-fp8:
    billions: 397
    weights: fp8
    config: {<<: *qwen35-397b, quantization_config: *block-fp8}
  qwen3.5-397b-mxfp4:
    billions: 397
    weights: mxfp4
    config: {<<: *qwen35-397b, quantization_config: *mxfp4}

  gpt-oss-120b:
    billions: 117
    weights: mxfp4
    config:
      architectures: [GptOssForCausalLM]
      model_type: gpt_oss
      vocab_size: 201088
      hidden_size: 2880
      intermediate_size: 2880
      num_hidden_layers: 36
      num_attention_heads: 64
      num_key_value_heads: 8
      head_dim: 64
      sliding_window: 128
      num_local_experts: 128
      num_experts_per_tok: 4
      swiglu_limit: 7.0
      max_position_embeddings: 131072
      quantization_config:
        quant_method: mxfp4
        modules_to_not_convert: ["model.layers.*.self_attn", "model.layers.*.mlp.router", model.embed_tokens, lm_head]

  minimax-m2.5:
    billions: 229
    weights: fp8
    config:
      architectures: [MiniMaxM2ForCausalLM]
      model_type: minimax_m2
      auto_map: {AutoConfig: configuration_minimax_m2.MiniMaxM2Config}
      vocab_size: 200064
      hidden_size: 3072
      intermediate_size: 1536
      num_hidden_layers: 62
      num_attention_heads: 48
      num_key_value_heads: 8
      head_dim: 128
      rotary_dim: 64
      num_local_experts: 256
      num_experts_per_tok: 8
      max_position_embeddings: 196608
      rope_theta: 5000000
      quantization_config: *block-fp8

  deepseek-r1:
    billions: 671
    weights: fp8
    config: &r1
      architectures: [DeepseekV3ForCausalLM]
      model_type: deepseek_v3
      auto_map: {AutoConfig: configuration_deepseek.DeepseekV3Config}
      dtype: bfloat16
      vocab_size: 129280
      hidden_size: 7168
      intermediate_size: 18432
      moe_intermediate_size: 2048
      num_hidden_layers: 61
      first_k_dense_replace: 3
      num_nextn_predict_layers: 1
      num_attention_heads: 128
      num_key_value_heads: 128
      q_lora_rank: 1536
      kv_lora_rank: 512
      qk_nope_head_dim: 128
      qk_rope_head_dim: 64
      v_head_dim: 128
      n_routed_experts: 256
      n_shared_experts: 1
      num_experts_per_tok: 8
      n_group: 8
      topk_group: 4
      topk_method: noaux_tc
      scoring_func: sigmoid
      routed_scaling_factor: 2.5
      max_position_embeddings: 163840
      rope_theta: 10000
      rope_scaling: &yarn {type: yarn, factor: 40, original_max_position_embeddings: 4096, mscale: 1.0, mscale_all_dim: 1.0}
      quantization_config: *block-fp8
  deepseek-r1-mxfp4:
    billions: 671
    weights: mxfp4
    config: {<<: *r1, quantization_config: *mxfp4}
  deepseek-v3.2:
    billions: 671
    weights: fp8
    config: &v32
      <<: *r1
      architectures: [DeepseekV32ForCausalLM]
      model_type: deepseek_v32
      auto_map: {}
      index_n_heads: 64
      index_head_dim: 128
      index_topk: 2048
      quantization_config: {<<: *block-fp8, scale_fmt: ue8m0}
  deepseek-v3.2-channel-fp8:
    billions: 671
    weights: fp8
    config: {<<: *v32, quantization_config: *channel-fp8}
  deepseek-v4:
    config:
      architectures: [DeepseekV4ForCausalLM]
      model_type: deepseek_v4
      dtype: bfloat16
      expert_dtype: fp4
      vocab_size: 129280
      hidden_size: 7168
      moe_intermediate_size: 3072
      num_hidden_layers: 61
      num_nextn_predict_layers: 1
      num_attention_heads: 128
      num_key_value_heads: 1
      head_dim: 512
      q_lora_rank: 1536
      o_groups: 16
      n_routed_experts: 384
      num_experts_per_tok: 6
      qk_rope_head_dim: 64
      index_n_heads: 64
      index_head_dim: 128
      index_topk: 1024
      compress_ratios: [128, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
        4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0]
      sliding_window: 128
      max_position_embeddings: 1048576
      quantization_config: {<<: *block-fp8, scale_fmt: ue8m0}

  kimi-k2-mxfp4:
    billions: 1026
    weights: mxfp4
    config: &k2
      <<: *r1
      model_type: kimi_k2
      vocab_size: 163840
      first_k_dense_replace: 1
      num_nextn_predict_layers: 0
      num_attention_heads: 64
      num_key_value_heads: 64
      n_routed_experts: 384
      n_group: 1
      topk_group: 1
      routed_scaling_factor: 2.827
      max_position_embeddings: 262144
      rope_theta: 50000.0
      rope_scaling: {<<: *yarn, factor: 64.0}
      quantization_config: *mxfp4-with-fp8-attention
  kimi-k2.5-mxfp4:
    billions: 1026
    weights: mxfp4
    config:
      architectures: [KimiK25ForConditionalGeneration]
      model_type: kimi_k25
      auto_map: {AutoConfig: configuration_kimi_k25.KimiK25Config}
      dtype: bfloat16
      tie_word_embeddings: false
      text_config: *k2
      vision_config: {vt_hidden_size: 1152, vt_num_hidden_layers: 27, text_hidden_size: 7168}
      quantization_config: *mxfp4-with-fp8-attention

  kimi-k2.5:
    billions: 1026
    weights: int4
    config:
      architectures: [KimiK25ForConditionalGeneration]
      model_type: kimi_k25
      auto_map: {AutoConfig: configuration_kimi_k25.KimiK25Config}
      dtype: bfloat16
      tie_word_embeddings: false
      text_config: {<<: *k2, quantization_config: *kimi-int4}
      vision_config: {vt_hidden_size: 1152, vt_num_hidden_layers: 27, text_hidden_size: 7168}

  kimi-k3:
    config:
      architectures: [KimiK3ForConditionalGeneration]
      model_type: kimi_k3
      dtype: bfloat16
      vision_config: {mm_hidden_size: 1024, text_hidden_size: 7168}
      text_config:
        architectures: [KimiLinearForCausalLM]
        model_type: kimi_linear
        dtype: bfloat16
        vocab_size: 163840
        hidden_size: 7168
        intermediate_size: 33792
        moe_intermediate_size: 3072
        num_hidden_layers: 93
        first_k_dense_replace: 1
        num_attention_heads: 96
        q_lora_rank: 1536
        kv_lora_rank: 512
        qk_nope_head_dim: 128
        qk_rope_head_dim: 64
        v_head_dim: 128
        num_experts: 896
        num_experts_per_token: 16
        max_position_embeddings: 1048576

  glm-4.7-fp8:
    billions: 355
    weights: fp8
    config:
      architectures: [Glm4MoeForCausalLM]
      model_type: glm4_moe
      dtype: bfloat16
      vocab_size: 151552
      hidden_size: 5120
      intermediate_size: 12288
      moe_intermediate_size: 1536
      num_hidden_layers: 92
      first_k_dense_replace: 3
      num_nextn_predict_layers: 1
      num_attention_heads: 96
      num_key_value_heads: 8
      head_dim: 128
      attention_bias: true
      use_qk_norm: true
      n_routed_experts: 160
      num_experts_per_tok: 8
      routed_scaling_factor: 2.5
      max_position_embeddings: 202752
      quantization_config:
        quant_method: compressed-tensors
        format: float-quantized
        ignore: [lm_head]
        config_groups:
          all:
            targets: [Linear]
            weights: {type: float, num_bits: 8, strategy: channel, symmetric: true}
            input_activations: {type: float, num_bits: 8, strategy: token, dynamic: true}
  glm-5.1-fp8:
    billions: 744
    weights: fp8
    config: &glm5
      architectures: [GlmMoeDsaForCausalLM]
      model_type: glm_moe_dsa
      dtype: bfloat16
      vocab_size: 154880
      hidden_size: 6144
      intermediate_size: 12288
      moe_intermediate_size: 2048
      num_hidden_layers: 78
      first_k_dense_replace: 3
      num_nextn_predict_layers: 1
      num_attention_heads: 64
      num_key_value_heads: 64
      q_lora_rank: 2048
      kv_lora_rank: 512
      qk_nope_head_dim: 192
      qk_rope_head_dim: 64
      v_head_dim: 256
      index_n_heads: 32
      index_head_dim: 128
      index_topk: 2048
      indexer_rope_interleave: true
      rope_interleave: true
      n_routed_experts: 256
      num_experts_per_tok: 8
      max_position_embeddings: 202752
      rope_parameters: {rope_type: default, rope_theta: 1000000}
      quantization_config: *block-fp8
  glm-5.2-fp8:
    billions: 744
    weights: fp8
    config: &glm52
      <<: *glm5
      index_topk_freq: 4
      index_skip_topk_offset: 3
      max_position_embeddings: 1048576
      rope_parameters: {rope_type: default, rope_theta: 8000000}
  glm-5.2-mxfp4:
    billions: 744
    weights: mxfp4
    config: {<<: *glm52, quantization_config: *mxfp4}
