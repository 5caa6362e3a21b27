"""Stands in for the code in Moonshot's checkpoint: what SGLang calls of it, over transformers'."""

import json
from pathlib import Path

from transformers import AutoTokenizer, Kimi_K25ImageProcessor


class Kimi:
    def __init__(self, folder):
        self.tokenizer, self.media_processor = AutoTokenizer.from_pretrained(folder), self
        stored = json.loads(Path(folder, "preprocessor_config.json").read_text())
        self.media_proc_cfg = stored["media_proc_cfg"]
        self.image_processor = Kimi_K25ImageProcessor(patch_size=self.media_proc_cfg["patch_size"])

    @classmethod
    def from_pretrained(cls, folder, **_):
        return cls(folder)

    @classmethod
    def register_for_auto_class(cls):
        pass

    def media_tokens_calculator(self, media):
        return self.image_processor(media["image"], return_tensors="pt").image_grid_thw.prod() // 4

    def __call__(self, text, medias=(), **_):
        inputs = dict(self.tokenizer(text, return_tensors="pt"))
        if medias:
            images = self.image_processor([each["image"] for each in medias], return_tensors="pt")
            inputs |= {"pixel_values": images.pixel_values, "grid_thws": images.image_grid_thw}
        return inputs
