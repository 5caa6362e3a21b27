"""SGLang's Mistral tower has one activation, whatever the config says."""

import openai
import pytest

from tests.e2e.test_images import CONVERSATIONS, chat, serving
from tests.models.families import edit_config
from tests.models.with_images import WithImages


@pytest.mark.slow
def test_a_tower_that_the_host_would_compute_wrongly_is_left_out(tmp_path):
    tower = WithImages(tmp_path, "mistral3").model.config.vision_config.to_dict()
    edit_config(tmp_path, vision_config=tower | {"hidden_act": "gelu"})
    with serving(tmp_path) as server:
        assert server.active["model"] == "Ministral3" and "hidden_act, gelu" in server.log
        with pytest.raises(openai.BadRequestError, match=r"(?i)image|multimodal"):
            chat(server, CONVERSATIONS[0])
