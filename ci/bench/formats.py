"""bf16, and the integer formats that we quantise to at load."""

from atom_plugin.models.config_file import read_fields

BF16 = "bf16"
FORMATS = BF16, "atom_int8", "atom_w8a8", "atom_int4", "atom_w4a8"
EIGHT_BIT_INPUTS = {"atom_w8a8": "atom_int8", "atom_w4a8": "atom_int4"}  # and their twins without


def fields_in(model, name):
    """The model's config, as --quantization leaves it."""
    quantisation = {} if name == BF16 else {"quantization_config": {"quant_method": name}}
    return read_fields(model) | quantisation
