"""Divisions that cannot be served stop start-up, with the cause, before any process is started."""

import json

import pytest

from atom_plugin.errors import AtomError
from tests.conftest import HOST, is_since
from tests.hosts.forks import starter
from tests.hosts.quantised_configs import GPT2, LLAMA, quantised

MIXTRAL = "MixtralForCausalLM", "mixtral"  # 8 experts and 32 layers
HYBRID = "Qwen3NextForCausalLM", "qwen3_next"  # of whose layers every fourth has attention
NGRAM = """--speculative-config '{"method": "ngram", "num_speculative_tokens": 2}'"""


def connector(name, **options):
    config = {"kv_connector": name, "kv_role": "kv_both", **options}
    return f"--kv-transfer-config '{json.dumps(config)}'"


REFUSED = {
    "vllm": [
        (MIXTRAL, "-dp 3 -ep", "8 experts cannot be dealt to 3 ranks.* can: 1, 2, 4, 8$"),
        (LLAMA, "-pp 33", "32 layers in 33 pipeline stages.* from 1 to 32"),
        (GPT2, "-pp 2", r"not ours \(drop --pipeline-parallel-size\)"),
        (LLAMA, f"-pp 2 {NGRAM}", "--speculative-config cannot be combined with --pipeline"),
        (MIXTRAL, f"-dp 2 -ep {NGRAM}", "cannot be combined with --enable-expert-parallel"),
        (LLAMA, connector("DecodeBenchConnector"), "connector DecodeBenchConnector.* NixlConn"),
        (LLAMA, connector("ExampleConnector"), "not yet written.* --no-enable-chunked-prefill"),
        (LLAMA, "--kv-offloading-size 1", "in RAM already.* drop --kv-offloading-size"),
        (HYBRID, connector("NixlConnector"), "not transfer or offload recurrent state"),
        (HYBRID, "-pp 16", "layers 0 to 2 are all of one kind"),
        (HYBRID, f"--enable-prefix-caching {NGRAM}", "--enable-prefix-caching cannot be combined"),
    ],
    "sglang": [
        (MIXTRAL, "--tp-size 16 --ep-size 16", "8 experts cannot be dealt to 16 .* 1, 2, 4, 8$"),
        (MIXTRAL, "--tp-size 4 --ep-size 3", "--ep-size asks for 3 groups.*: 1, 2, 4$"),
        (MIXTRAL, "--tp-size 4 --attn-dp-size 3", "--attn-dp-size asks for 3 groups.*: 1, 2, 4$"),
        (LLAMA, "--pp-size 33", "32 layers in 33 pipeline stages.* from 1 to 32"),
        (GPT2, "--pp-size 2", r"not ours \(drop --pp-size\)"),
        (HYBRID, "--page-size 16", "pages of one token.* --disable-radix-cache"),
        (HYBRID, "--mamba-radix-cache-strategy extra_buffer", "drop --mamba-radix-cache-strategy"),
        (LLAMA, "--pp-size 2 --speculative-algorithm NGRAM", "cannot be combined with --pp-size"),
        (
            LLAMA,
            "--disaggregation-mode decode --disaggregation-transfer-backend fake",
            "by fake.* among mooncake, mooncake_tcp$",
        ),
    ],
}[HOST]
if HOST == "vllm" and is_since("0.36"):
    REFUSED += [(LLAMA, connector("NixlConnector", enable_kv_checksum=True), "drop enable_kv_c")]


def _resolve(model, flags):
    starter().resolve(model, flags)


@pytest.mark.parametrize("family, flags, cause", REFUSED)
def test_a_division_that_is_refused(in_host, tmp_path, family, flags, cause):
    with pytest.raises(AtomError, match=cause):
        in_host(_resolve, quantised(tmp_path, family, None), flags)
