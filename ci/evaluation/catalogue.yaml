# What the accuracy jobs run. docs/accuracy.md explains the fields.
version: 1
entries:
  - name: smollm2
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    hardware: {amd_gpus: 0, memory_gib: 6}
    jobs: {atom: {}, vllm: {}, sglang: {}}
    tasks:
      lambada:
        rows: 300
        thresholds:
          acc: {max_drop: 0.02, source: transformers}
          perplexity: {max_ratio: 1.02, source: transformers}
      decode: &decode
        rows: 16
        thresholds:
          mean_error: {max_ratio: 1.5, source: transformers}
          worst_error: {max_ratio: 3, source: transformers}

  # Rounding to bf16 can hide a subtle fault, so each job also decodes in fp32.
  - name: smollm2-fp32
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
    hardware: {amd_gpus: 0, memory_gib: 6}
    jobs: {atom: {}}
    tasks:
      decode: &exact-decode
        rows: 16
        thresholds:
          mean_error: {max_ratio: 0.01, source: transformers}
          worst_error: {max_ratio: 0.01, source: transformers}

  - name: smollm2-fp32-preempted
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
    hardware: {amd_gpus: 0, memory_gib: 6}
    must_preempt: true
    jobs:
      vllm:
        args: --max-model-len 512 --num-gpu-blocks-override 24 --max-num-batched-tokens 256
      sglang:
        args: --context-length 512 --max-total-tokens 768 --chunked-prefill-size 256
        env: {SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION: "2"}  # or it admits only what will fit
    tasks:
      decode: *exact-decode

  - name: smollm2-360m-int8
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    quantization: atom_int8
    hardware: {amd_gpus: 0, memory_gib: 8}
    jobs: {atom: {}, vllm: {}, sglang: {}}
    tasks:
      lambada:
        rows: 150
        thresholds:
          acc: {max_drop: 0.03, source: transformers}
          perplexity: {max_ratio: 1.03, source: transformers}

  - name: granite-moe
    model: ibm-granite/granite-3.1-1b-a400m-instruct
    hardware: {amd_gpus: 0, memory_gib: 16}
    jobs:
      atom: {}
      vllm: {args: --max-model-len 4096}
      sglang: {args: --context-length 4096}
    tasks:
      lambada:
        rows: 100
        thresholds:
          acc: {max_drop: 0.03, source: transformers}
          perplexity: {max_ratio: 1.04, source: transformers}
      decode: *decode

  - name: granite-dense
    model: ibm-granite/granite-3.3-2b-instruct
    hardware: {amd_gpus: 0, memory_gib: 20}
    jobs:
      atom: {}
      vllm: {args: --max-model-len 4096}
      sglang: {args: --context-length 4096}
    tasks:
      lambada:
        rows: 50
        thresholds:
          acc: {max_drop: 0.04, source: transformers}
          perplexity: {max_ratio: 1.04, source: transformers}

  # vLLM's CI publishes transformers' scores for these, and allows 8% less.
  - name: llama3-8b
    model: meta-llama/Meta-Llama-3-8B-Instruct
    hardware: {amd_gpus: 1, memory_gib: 24}
    jobs: {atom: {}, vllm: {}, sglang: {}}
    tasks:
      gsm8k:
        rows: 250
        thresholds:
          exact_match:
            published: 0.756
            max_drop: 0.06
            source: https://github.com/vllm-project/vllm/blob/8d5a437ea992bcb6e1d1ab5afc7a002f6e0054e8/.buildkite/lm-eval-harness/configs/Meta-Llama-3-8B-Instruct.yaml

  - name: llama3-70b
    model: meta-llama/Meta-Llama-3-70B-Instruct
    hardware: {amd_gpus: 2, memory_gib: 96}
    jobs:
      vllm: {args: --tensor-parallel-size 2}
      sglang: {args: --tp-size 2}
    tasks:
      gsm8k:
        rows: 250
        thresholds:
          exact_match:
            published: 0.892
            max_drop: 0.071
            source: https://github.com/vllm-project/vllm/blob/b56f185f55e03959caa8451e0137afcd69d7ae05/.buildkite/lm-eval-harness/configs/Meta-Llama-3-70B-Instruct.yaml

  - name: mixtral-8x7b
    model: mistralai/Mixtral-8x7B-Instruct-v0.1
    hardware: {amd_gpus: 1, memory_gib: 128}
    jobs: {atom: {}, vllm: {}, sglang: {}}
    tasks:
      gsm8k:
        rows: 250
        thresholds:
          exact_match:
            published: 0.616
            max_drop: 0.049
            source: https://github.com/vllm-project/vllm/blob/6d336571b7c6f8fc13b6214cecba99fff6ba29ed/.buildkite/lm-eval-harness/configs/Mixtral-8x7B-Instruct-v0.1.yaml
