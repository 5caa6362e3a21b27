"""What each host makes of its flags for speculation, before any weights are loaded."""

import json
import shlex

import pytest

from atom_plugin.errors import AtomError
from atom_plugin.speculation.config import Method
from tests.conftest import HOST
from tests.e2e.speculation_checks import flags
from tests.hosts.forks import config_only
from tests.models.families import edit_config, save
from tests.speculation import heads

if HOST == "vllm":
    from tests.hosts.start_vllm import speculation_of
else:
    from tests.hosts.start_sglang import speculation_of


def vllm(**config):
    return f"--speculative-config '{json.dumps({'num_speculative_tokens': 2, **config})}'"


REFUSED = {
    "vllm": [
        (vllm(method="suffix"), "by the method 'suffix'"),
        (vllm(method="ngram", rejection_sample_method="synthetic"), "rejection_sample_method"),
        (vllm(method="ngram") + " --return-sampling-mask", "--return-sampling-mask cannot"),
        (vllm(method="mtp"), "no MTP layer for LlamaForCausalLM"),
    ],
    "sglang": [
        ("--speculative-algorithm DFLASH", "by the algorithm DFLASH"),
        ("--speculative-algorithm NGRAM --speculative-ngram-max-bfs-breadth 4", "4 drafts a tree"),
        ("--speculative-algorithm EAGLE --speculative-eagle-topk 4", "topk 4 drafts a tree"),
        ("--speculative-algorithm EAGLE --speculative-accept-threshold-acc 0.5", "threshold-acc"),
        ("--speculative-algorithm NGRAM --speculative-num-draft-tokens 1", "room for a draft"),
        ("--speculative-algorithm STANDALONE", "needs a checkpoint to draft with"),
        ("--speculative-algorithm NEXTN", "no MTP layer for LlamaForCausalLM"),
        ("--speculative-draft-model-path x", "names no method"),
    ],
}


@pytest.mark.parametrize("words, cause", REFUSED[HOST])
def test_what_is_refused_is_named(in_host, llama, words, cause):
    with pytest.raises(AtomError, match=cause):
        in_host(speculation_of, llama, words)


def test_a_model_that_is_not_ours_cannot_speculate(in_host, tmp_path):
    model = config_only(tmp_path, "GPT2LMHeadModel", "gpt2")
    with pytest.raises(AtomError, match="speculative decoding for a model that is not ours"):
        in_host(speculation_of, model, shlex.join(flags("ngram")))


def test_a_draft_with_another_vocabulary_is_refused(in_host, llama, tmp_path):
    with pytest.raises(AtomError, match="another vocabulary, of 211 tokens"):
        in_host(speculation_of, llama, shlex.join(flags("draft_model", save(tmp_path, "qwen2"))))


def test_a_head_as_speculators_saves_it_and_a_draft_in_a_format_of_ours(in_host, tmp_path):
    oracle = heads.Eagle3(heads.save_target(tmp_path, "qwen3"), taps=(1, 2, 5))
    head = oracle.save_as_speculators(tmp_path / "head")
    asked = in_host(speculation_of, tmp_path, shlex.join(flags("eagle3", head, drafts=5)))
    assert (asked.method, asked.max_drafts) == (Method.EAGLE3, 5)
    assert asked.fields["eagle_aux_hidden_state_layer_ids"] == [1, 2, 5]

    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    draft = save(tmp_path / "draft", "llama")
    edit_config(draft, quantization_config=fp8)
    asked = in_host(speculation_of, tmp_path, shlex.join(flags("draft_model", draft)))
    assert (asked.method, asked.fields["quantization_config"]) == (Method.DRAFT_MODEL, fp8)
