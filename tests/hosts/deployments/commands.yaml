# Serve commands of the kind that AMD runs on its own plugin, for the models of models.yaml.
#
#   ranks        tensor-parallel sizes, each of which is tried
#   cards        by default, mi355x
#   with         tells apart the entries of one model
#   draft        a second model, whose folder stands for DRAFT in the flags
#
# Our model must serve each, with its attention, experts and linear layers on AITER, unless it says:
#
#   refused      these flags are refused by name
#   handed_over  the host's own model serves it
#   off_aiter    these ops get none of AITER's kernels
#   weights      it is quantised at load, to this narrowest format
#   padding      the kernels hold this many times its parameters
#
# So when a feature arrives, delete the entry's `refused` or `handed_over`. A new family also needs
# `billions` and `weights` in models.yaml.

anchors:
  - &both [mi300x, mi355x]
  - &short --trust-remote-code --max-num-batched-tokens 16384 --max-model-len 16384
  - &usual >-  # AMD's script adds these to each of its vLLM commands.
    --async-scheduling --load-format fastsafetensors --kv-cache-dtype fp8 --trust-remote-code
    --compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE"}' --no-enable-prefix-caching
  - &latent >-
    --trust-remote-code --attention-backend aiter --kv-cache-dtype fp8_e4m3
    --mem-fraction-static 0.85 --page-size 1 --disable-radix-cache
  - &hybrid --mem-fraction-static 0.9 --reasoning-parser qwen3 --disable-radix-cache

vllm:
  - {model: llama-3.1-8b, ranks: [1], cards: *both}
  - model: llama-3.1-8b
    with: eagle3
    ranks: [1]
    draft: llama-3.1-8b-eagle3
    flags: >-
      --speculative-config '{"method": "eagle3", "model": "DRAFT", "num_speculative_tokens": 3}'
  - {model: llama-3.1-405b, ranks: [8], flags: --load-format safetensors}
  - model: llama-3.1-405b-fbgemm
    ranks: [8]
    flags: --load-format safetensors --allow-deprecated-quantization
    handed_over: true

  - {model: qwen3-235b-fp8, ranks: [4]}
  - model: qwen3-235b-fp8
    with: expert parallelism
    ranks: [8]
    flags: --enable-expert-parallel
  - model: qwen3-next-fp8
    ranks: [1, 4]
    flags: --trust-remote-code --max-num-batched-tokens 32768 --max-model-len 16384
  - model: qwen3-next-fp8
    with: mtp
    ranks: [4]
    flags: >-
      --max-model-len 16384 --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'
  - model: qwen3.5-397b-fp8
    ranks: [8]
    flags: --attention-backend ROCM_AITER_FA --gpu-memory-utilization 0.8 --max-model-len 16384
  - model: qwen3.5-397b-mxfp4
    ranks: [4]
    flags: >-
      --async-scheduling --load-format fastsafetensors --kv-cache-dtype fp8
      --compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE"}' --no-enable_prefix_caching

  - model: gpt-oss-120b
    ranks: [1, 2]
    flags: &half --gpu-memory-utilization 0.5 --max-num-batched-tokens 16384 --max-model-len 16384
  - model: gpt-oss-120b
    ranks: [8]
    flags: *half
    padding: 1.52  # A rank's 360 x 2880 of each expert become 512 x 3072.
  - {model: gpt-oss-120b, with: fp8 cache, ranks: [2], flags: *usual}
  - model: minimax-m2.5
    ranks: [2, 4]
    cards: *both
    flags: --trust-remote-code --kv-cache-dtype fp8 --max-num-batched-tokens 16384 --max-model-len 16384

  - {model: deepseek-r1, ranks: [8], cards: *both, flags: *short}
  - {model: deepseek-r1, with: fp8 cache, ranks: [8], cards: *both, flags: *usual}
  - model: deepseek-r1
    with: replicas
    ranks: [1]
    flags: --data-parallel-size 8 --enable-expert-parallel
    expert_replicas: 8
  - {model: deepseek-r1-mxfp4, ranks: [8], flags: *short}
  - model: deepseek-v3.2
    ranks: [4, 8]
    flags: &shared-indices >-
      --max-num-batched-tokens 16384 --max-model-len 16384
      --hf-overrides '{"use_index_cache": true, "index_topk_freq": 4}'
  - model: deepseek-v3.2
    with: mtp
    ranks: [4]
    flags: >-
      --max-model-len 16384 --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'
  - {model: deepseek-v3.2-channel-fp8, ranks: [4], flags: *shared-indices}
  - model: deepseek-v4
    ranks: [8]
    flags: --gpu-memory-utilization 0.9 --max-num-seqs 512 --tokenizer-mode deepseek_v4
    handed_over: true

  - {model: kimi-k2-mxfp4, ranks: [4, 8], flags: *short}
  - {model: kimi-k2-mxfp4, with: fp8 cache, ranks: [8], flags: *usual}
  - {model: kimi-k2.5-mxfp4, ranks: [4], flags: *short}
  - model: kimi-k2.5-mxfp4
    with: text only
    ranks: [4]
    flags: --trust-remote-code --language-model-only --max-model-len 16384
  - {model: kimi-k2.5, ranks: [8], flags: --trust-remote-code, off_aiter: [experts]}
  - model: kimi-k2.5
    with: text only
    ranks: [8]
    flags: --trust-remote-code --language-model-only
    off_aiter: [experts]
  - model: kimi-k3
    with: quantised at load
    ranks: [8]
    flags: >-
      --language-model-only --kv-cache-dtype fp8 --max-model-len 16384 --block-size 128
      --additional-config '{"online_quant_config": {"global_quant_config": "ptpc_fp8"}}'
    handed_over: true
    refused: [--additional-config]

  - {model: glm-4.7-fp8, ranks: [4, 8], flags: *short}
  - {model: glm-4.7-fp8, with: fp8 cache, ranks: [4], flags: *usual}
  - model: glm-4.7-fp8
    with: mtp
    ranks: [8]
    flags: --speculative-config.method mtp --speculative-config.num_speculative_tokens 1
  - model: glm-5.1-fp8
    ranks: [8]
    cards: *both
    flags: >-
      --default-chat-template-kwargs '{"enable_thinking": false}' --max-num-batched-tokens 16384
      --max-model-len 16384
  - model: glm-5.2-fp8
    with: quantised at load
    ranks: [4]
    flags: >-  # Its million tokens of context fit only in an FP8 cache.
      --kv-cache-dtype fp8 --max-num-batched-tokens 16384 --gpu-memory-utilization 0.9
      --additional-config '{"online_quant_config": {"global_quant_config": "ptpc_fp8",
      "layer_quant_config": {"model.layers.*.mlp.experts": "mxfp8"},
      "exclude_layer": ["lm_head", "model.embed_tokens", "*.mlp.gate"]}}'
    off_aiter: [experts]  # We have no call of AITER's for MXFP8 weights.
  - model: glm-5.2-mxfp4
    with: quantised at load
    ranks: [4]
    flags: >-
      --max-num-batched-tokens 16384 --gpu-memory-utilization 0.9 --additional-config
      '{"online_quant_config": {"global_quant_config": "ptpc_fp8",
      "exclude_layer": ["lm_head", "model.embed_tokens", "*.mlp.gate", "*expert*"]}}'
  - model: glm-5.2-mxfp4
    with: mtp
    ranks: [4]
    flags: >-
      --kv-cache-dtype fp8 --max-num-batched-tokens 16384 --gpu-memory-utilization 0.9
      --additional-config '{"online_quant_config": {"global_quant_config": "ptpc_fp8",
      "exclude_layer": ["lm_head", "model.embed_tokens", "*.mlp.gate", "*expert*"]}}'
      --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'

sglang:
  - model: llama-3.1-8b
    with: eagle3
    ranks: [1]
    draft: llama-3.1-8b-eagle3
    flags: >-
      --speculative-algorithm EAGLE3 --speculative-draft-model-path DRAFT --speculative-num-steps 3
      --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
  - model: qwen3-32b-fp8
    ranks: [1, 8]
    cards: *both
    flags: --page-size 16 --mem-fraction-static 0.9 --reasoning-parser qwen3 --disable-radix-cache
  - {model: qwen3.5-35b, ranks: [2], flags: *hybrid}
  - {model: qwen3.5-35b-fp8, ranks: [1], flags: *hybrid}
  - {model: qwen3.5-35b-channel-fp8, ranks: [1], flags: *hybrid}
  - {model: qwen3.5-397b-fp8, ranks: [4, 8], flags: *hybrid}

  - {model: deepseek-r1, ranks: [4], flags: *latent}
  - {model: deepseek-r1, ranks: [8], cards: *both, flags: *latent}
  - model: deepseek-r1
    with: quantised at load
    ranks: [4]
    flags: >-
      --kv-cache-dtype fp8_e4m3 --page-size 1 --disable-radix-cache --model-loader-extra-config
      '{"online_quant_config": {"global_quant_config": "mxfp4",
      "exclude_layer": ["model.layers.*.self_attn.*", "model.layers.61.*", "lm_head"]}}'
    weights: mxfp4
  - {model: deepseek-r1-mxfp4, ranks: [4, 8], flags: *latent}
  - model: deepseek-r1-mxfp4
    with: mtp
    ranks: [8]
    flags: >-
      --kv-cache-dtype fp8_e4m3 --speculative-algorithm NEXTN --speculative-num-steps 3
      --speculative-eagle-topk 1 --speculative-num-draft-tokens 4 --max-running-requests 256
      --cuda-graph-bs-decode 1 2 4 8 16 32 64 128 256
  - {model: deepseek-v3.2, ranks: [4, 8], flags: *latent}
  - model: deepseek-v3.2
    with: replicas
    ranks: [8]
    flags: --data-parallel-size 8 --expert-parallel-size 8 --enable-dp-attention --kv-cache-dtype fp8_e4m3
    expert_replicas: 8
  - model: deepseek-v4
    ranks: [8]
    flags: >-
      --kv-cache-dtype fp8_e4m3 --mem-fraction-static 0.9 --swa-full-tokens-ratio 0.1
      --max-running-requests 256 --page-size 256 --disable-shared-experts-fusion
      --tool-call-parser deepseekv4 --reasoning-parser deepseek-v4
    handed_over: true

  - {model: kimi-k2.5-mxfp4, ranks: [4], flags: *latent}
  - model: kimi-k2.5-mxfp4
    with: text only
    ranks: [4, 8]
    flags: --trust-remote-code --language-model-only --kv-cache-dtype fp8_e4m3 --page-size 1
  - {model: kimi-k2.5, ranks: [8], flags: --trust-remote-code, off_aiter: [experts]}
  - model: kimi-k2.5
    with: text only
    ranks: [8]
    flags: --trust-remote-code --language-model-only
    off_aiter: [experts]
  - model: kimi-k3
    ranks: [8]
    flags: --attention-backend aiter --kv-cache-dtype fp8_e4m3 --page-size 128 --context-length 16384
    handed_over: true

  - {model: glm-5.1-fp8, ranks: [8], cards: *both, flags: *latent}
  - model: glm-5.1-fp8
    with: other kernels
    ranks: [8]
    flags: --dsa-prefill-backend tilelang --dsa-decode-backend tilelang --kv-cache-dtype fp8_e4m3 --page-size 1
  - model: glm-5.2-fp8
    ranks: [8]
    flags: --mem-fraction-static 0.8 --disable-radix-cache --max-prefill-tokens 65536 --kv-cache-dtype fp8_e4m3
  - model: glm-5.2-fp8
    with: quantised at load
    ranks: [4]
    flags: >-
      --kv-cache-dtype fp8_e4m3 --mem-fraction-static 0.8 --model-loader-extra-config
      '{"online_quant_config": {"global_quant_config": "ptpc_fp8",
      "layer_quant_config": {"model.layers.*.mlp.experts": "per_block_fp8"},
      "exclude_layer": ["lm_head", "model.embed_tokens", "*.mlp.gate"]}}'
  - model: glm-5.2-fp8
    with: context parallelism
    ranks: [4]
    flags: --attn-cp-size 4 --max-prefill-tokens 30720 --chunked-prefill-size 30720
    refused: [--attn-cp-size]
  - model: glm-5.2-mxfp4
    with: quantised at load
    ranks: [4]
    flags: >-
      --kv-cache-dtype fp8_e4m3 --mem-fraction-static 0.8 --model-loader-extra-config
      '{"online_quant_config": {"global_quant_config": "ptpc_fp8",
      "exclude_layer": ["lm_head", "model.embed_tokens", "*.mlp.gate", "*expert*"]}}'
