"""What an operator types to quantise at load is understood, or refused with the fix."""

import json

import pytest

from atom_plugin.errors import AtomError
from atom_plugin.hosts.online_quantisation import Extras, read_extras, requested

PTPC, BLOCKS = ({"global_quant_config": name} for name in ("ptpc_fp8", "per_block_fp8"))
EXCLUSION = {"exclude_layer": ["*attn*"]}


@pytest.mark.parametrize(
    "flag, online, wanted",
    [
        (None, None, None),
        ("atom_int8", {}, None),
        ("atom_fp8", None, PTPC),
        ("atom_fp8", BLOCKS, BLOCKS),
        ("atom_mxfp4", EXCLUSION, EXCLUSION | {"global_quant_config": "mxfp4"}),
        ("fp8", PTPC, PTPC),
    ],
)
def test_the_flag_and_the_config_together(flag, online, wanted):
    assert requested(flag, online) == wanted


@pytest.mark.parametrize(
    "flag, online, message",
    [
        (None, "ptpc_fp8", "'ptpc_fp8' is not a JSON object"),
        (None, PTPC | {"exclude_layers": []}, "no key 'exclude_layers'.*closest: exclude_layer"),
        (None, {"global_quant_config": "ptpc-fp8"}, "'ptpc-fp8'.*closest: ptpc_fp8"),
        (None, {"global_quant_config": False}, "global_quant_config is False"),
        (None, {"layer_quant_config": {"*attn*": ""}}, r"\['\*attn\*'\] is ''.*one of ptpc_fp8"),
        (None, {"layer_quant_config": ["*attn*"]}, "give an object"),
        (None, PTPC | {"exclude_layer": {"lm_head": True}}, "give a list"),
        (None, PTPC | {"exclude_layer": [3]}, "exclude_layer holds 3"),
        (None, PTPC | {"exclude_layer": "lm_head,*attn*"}, "each pattern its own string"),
        (None, PTPC | {"exclude_layer": ["re:("]}, "mend the regex"),
        (None, EXCLUSION, "names no format"),
        ("atom_int8", EXCLUSION, "cannot be combined with atom_int8"),
        ("atom_mxfp4", PTPC, "is ptpc_fp8, but --quantization is atom_mxfp4"),
    ],
)
def test_a_config_that_is_refused(flag, online, message):
    with pytest.raises(AtomError, match=message):
        requested(flag, online)


def test_the_extras_may_hold_more():
    assert read_extras("{}", "--extras") == Extras()
    both = {"online_quant_config": PTPC, "num_threads": 8}
    assert read_extras(json.dumps(both), "--extras") == Extras(PTPC, has_others=True)


@pytest.mark.parametrize(
    "extras, message",
    [
        (PTPC, 'put it inside "online_quant_config"'),
        ({"online-quant-config": PTPC}, "spell it online_quant_config"),
        ({"online_quantization_config": PTPC}, "spell it online_quant_config"),
        ({"online_quant": PTPC}, "spell it online_quant_config"),
        (str({"online_quant_config": PTPC}), "--extras is not JSON"),
        ('{"online_quant_config": {"exclude_layer": ["lm_head",]}}', '"lm_head",].*trailing comma'),
        ([{"online_quant_config": PTPC}], "--extras is not a JSON object"),
    ],
)
def test_a_config_that_would_be_overlooked(extras, message):
    with pytest.raises(AtomError, match=message):
        read_extras(extras, "--extras")
