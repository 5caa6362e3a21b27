"""Small random checkpoints that take images, with their processors, as they are published."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests import oracle
from tests.models.families import edit_config, randomise, save_tokenizer, small_config

VOCABULARY, SIDE = 2003, 8  # pixels on the side of what becomes one token
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": SIDE // 2}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
_KIMI = "<|media_begin|>", "<|media_pad|>", "<|media_end|>", "<|kimi_k25_video_placeholder|>"
_KIMI_NAMES = {  # transformers does not quite save the names that it loads.
    "model.blocks": "model.layers",
    "model.mm_projector": "mm_projector",
    "encoder.patch_embed": "patch_embed",
}
_MISTRAL = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
_FIRST_SPECIAL = 3
_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif 'image' in part.type %}IMAGE{% elif 'video' in part.type %}VIDEO{% endif %}"
    "{% endfor %}{% endif %}{% endfor %}go"
)
# By transformers' name for each: the family of its text model.
WRAPPERS = {
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "mistral3": "ministral3",
    "kimi_k25": "deepseek_v3",
}


def picture(seed, rows=4, columns=6):
    """Noise, at a size that no processor changes."""
    shape = rows * SIDE, columns * SIDE, 3
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8))


class WithImages:
    """Saves the checkpoint, and is its oracle."""

    def __init__(self, folder, wrapper, **sizes):
        torch.manual_seed(0)
        text = small_config(WRAPPERS[wrapper], vocab_size=VOCABULARY, **sizes).to_dict()
        describe = {"mistral3": _mistral, "kimi_k25": _kimi}.get(wrapper, _qwen)
        fields, self.processor = describe(folder, text["hidden_size"])
        fields["tie_word_embeddings"] = text["tie_word_embeddings"]
        config = transformers.AutoConfig.for_model(wrapper, text_config=text, **fields)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        randomise(model)
        model.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        self.model = oracle.load(folder, auto_class=transformers.AutoModelForImageTextToText)
        if wrapper == "kimi_k25":
            _as_moonshot_publishes_it(folder, text["hidden_size"])

    def reply(self, parts, count):
        """The greedy tokens after these texts and images, as strings, and their logprobs."""
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}])
        images = [part for part in parts if not isinstance(part, str)]
        inputs = self.processor(text=[text], images=images or None, return_tensors="pt")
        inputs.pop("token_type_ids", None)
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = self.model.generate(**inputs, max_new_tokens=count, eos_token_id=None, **options)
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        return self.processor.tokenizer.convert_ids_to_tokens(best.indices.tolist()), best.values


def _tokenizer(folder, special, image, video=""):
    save_tokenizer(folder, VOCABULARY, dict(enumerate(special, _FIRST_SPECIAL)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", image).replace("VIDEO", video)
    return {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}


def _marker_ids():
    names = "vision_start", "image", "vision_end", "video"
    return {f"{name}_token_id": token for token, name in enumerate(names, _FIRST_SPECIAL)}


def _qwen(folder, hidden_size):
    tower = {"depth": 2, "num_heads": 2, "num_position_embeddings": 16, **_TOWER}
    tower |= {"out_hidden_size": hidden_size, "deepstack_visual_indexes": []}
    options = {"patch_size": _TOWER["patch_size"], "merge_size": 2, "temporal_patch_size": 2}
    options["size"] = {"shortest_edge": SIDE**2, "longest_edge": 2**18}
    start, image, end, video = _QWEN
    processor = transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**options),
        video_processor=transformers.Qwen3VLVideoProcessor(**options),
        **_tokenizer(folder, _QWEN, start + image + end, start + video + end),
    )
    return {"vision_config": tower, **_marker_ids()}, processor


def _mistral(folder, hidden_size):
    tower = {"model_type": "pixtral", "image_size": 256, "head_dim": 16, **_TOWER, **_LAYERS}
    tower["hidden_act"] = "silu"
    patch = {"patch_size": _TOWER["patch_size"]}
    processor = transformers.PixtralProcessor(
        image_processor=transformers.PixtralImageProcessor(size={"longest_edge": 256}, **patch),
        spatial_merge_size=2,
        **patch,
        **_tokenizer(folder, _MISTRAL, _MISTRAL[0]),
    )
    return {"vision_config": tower, "image_token_index": _FIRST_SPECIAL}, processor


def _kimi(folder, hidden_size):
    tower = {"pos_emb_height": 8, "pos_emb_width": 8, **_TOWER, **_LAYERS}
    patch = {"patch_size": _TOWER["patch_size"]}
    processor = transformers.Kimi_K25Processor(
        image_processor=transformers.Kimi_K25ImageProcessor(**patch),
        video_processor=transformers.Kimi_K25VideoProcessor(**patch),
        **_tokenizer(folder, _KIMI, "".join(_KIMI[:3])),
    )
    fields = {"vision_config": tower, "projection_hidden_size": _TOWER["hidden_size"]}
    return fields | _marker_ids(), processor


def _as_moonshot_publishes_it(folder, hidden_size):
    """The hosts read Moonshot's keys, and SGLang runs the processor's code in the checkpoint."""
    tower = json.loads((folder / "config.json").read_text())["vision_config"]
    tower |= {"init_pos_emb_height": 8, "init_pos_emb_width": 8, "text_hidden_size": hidden_size}
    tower |= {f"vt_{key}": tower[key] for key in ("hidden_size", "intermediate_size", *_LAYERS)}
    edit_config(folder, vision_config=tower, media_placeholder_token_id=_FIRST_SPECIAL + 1)
    edit_config(folder, architectures=["KimiK25ForConditionalGeneration"])
    edit_config(folder, use_unified_vision_chunk=True)
    tensors = load_file(folder / "model.safetensors")
    for saved, published in _KIMI_NAMES.items():
        tensors = {name.replace(saved, published): x.clone() for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    media = {"patch_size": _TOWER["patch_size"], "merge_kernel_size": 2}
    media |= {"in_patch_limit": 4096, "patch_limit_on_one_side": 512, "fixed_output_tokens": None}
    media |= {"in_patch_limit_each_frame": 256, "in_patch_limit_video": None}
    media |= {"temporal_merge_kernel_size": 4, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    preprocessor = {"media_proc_cfg": media, "auto_map": {"AutoProcessor": "kimi_processor.Kimi"}}
    (folder / "processor_config.json").unlink()
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    shutil.copy(Path(__file__).with_name("kimi_processor.py"), folder)
