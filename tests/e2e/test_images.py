"""Images by the chat API: the host's tower and processor, and our language model."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from PIL import Image

from tests.conftest import HOST, is_since
from tests.e2e import speculation_checks
from tests.e2e.server import Server, refusal
from tests.models.families import FAMILIES
from tests.models.test_checkpoint import rewrite
from tests.models.with_images import WRAPPERS, WithImages, picture

pytestmark = pytest.mark.slow
START = "whatisinthis" * 5
CONVERSATIONS = [
    [START, picture(0)],
    [START, picture(1)],  # the same tokens, which the prefix cache must tell apart
    [picture(2, 9, 7), "and", picture(0), "arealike"],  # cut by the end of a chunk
    [START],
]


def serving(folder, *args, **options):
    options = {"dtype": "float32", "context": 384, "chunk": 48, **options}
    return Server(model=str(folder), args=("--trust-remote-code", *args), **options)


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def as_content(part):
    if isinstance(part, dict):
        return part
    if isinstance(part, str):
        return {"type": "text", "text": part}
    data = base64.b64encode(part if isinstance(part, bytes) else png(part)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def chat(server, parts, logprobs=True, **options):
    (choice,) = server.client.chat.completions.create(
        model=server.options.model,
        messages=[{"role": "user", "content": list(map(as_content, parts))}],
        **{"temperature": 0, "max_tokens": 12, "logprobs": logprobs},
        extra_body={"ignore_eos": True, **options},
    ).choices
    entries = choice.logprobs.content if logprobs else ()
    return choice.message.content, [x.token for x in entries], [x.logprob for x in entries]


def check_against_transformers(server, checkpoint):
    alone = [chat(server, parts) for parts in CONVERSATIONS]
    for parts, (_, tokens, logprobs) in zip(CONVERSATIONS, alone, strict=True):
        wanted_tokens, wanted_logprobs = checkpoint.reply(parts, 12)
        assert tokens == wanted_tokens
        torch.testing.assert_close(torch.tensor(logprobs), wanted_logprobs, atol=1e-3, rtol=0)
    assert alone[0] != alone[1]
    with ThreadPoolExecutor() as pool:  # From the prefix cache, and then in steady decode.
        assert list(pool.map(lambda parts: chat(server, parts), CONVERSATIONS)) == alone
        steady = pool.map(lambda parts: chat(server, parts, logprobs=False)[0], CONVERSATIONS)
        assert list(steady) == [text for text, *_ in alone]
    assert chat(server, CONVERSATIONS[0], repetition_penalty=1.5)[1]


def check_bad_media_fail_alone(server):
    audio = {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}}
    too_large = "decompression bomb" if HOST == "sglang" and is_since("1.0") else "(?i)pixels"
    for part, cause in [
        (b"not an image", "(?i)image"),
        (png(picture(3))[:2000], "(?i)image"),
        (picture(4, 30, 30), "(?i)length|tokens"),
        (Image.new("1", (15000, 15000)), too_large),
        (audio, "(?i)audio"),
    ]:
        with pytest.raises(openai.APIStatusError, match=cause) as error:
            chat(server, [START, part])
        assert 400 <= error.value.status_code < 500
    assert server.health() == 200


@pytest.mark.parametrize("wrapper", ["qwen3_5", "mistral3", "kimi_k25"])
def test_it_matches_transformers(tmp_path, wrapper):
    checkpoint = WithImages(tmp_path, wrapper)
    # SGLang warms Kimi up on an image that is too large for these small patches.
    flags = ["--skip-server-warmup"] if (HOST, wrapper) == ("sglang", "kimi_k25") else []
    with serving(tmp_path, *flags) as server:
        assert server.active["model"] == FAMILIES[WRAPPERS[wrapper]][0]
        check_against_transformers(server, checkpoint)
        assert "atom: steady decode is in use" in server.log
        check_bad_media_fail_alone(server)


def test_two_ranks_with_experts_and_drafts(tmp_path):
    checkpoint = WithImages(tmp_path, "qwen3_5_moe")
    drafts = speculation_checks.flags("ngram")
    with serving(tmp_path, *drafts, ranks=2, env=speculation_checks.ALWAYS_DRAFT) as server:
        assert (server.active["model"], server.active["speculation"]) == ("Qwen35Moe", "ngram")
        check_against_transformers(server, checkpoint)


def test_a_broken_tower_is_refused_unless_only_text_is_wanted(tmp_path):
    checkpoint = WithImages(tmp_path, "qwen3_5")
    rewrite(tmp_path, {"model.visual.merger.norm.weight": None})
    assert "merger.norm.weight" in refusal(model=str(tmp_path), context=384)
    with serving(tmp_path, "--language-model-only") as server:
        assert server.active["model"] == "Qwen35" and "only the text model" in server.log
        assert chat(server, [START])[1] == checkpoint.reply([START], 12)[0]
        with pytest.raises(openai.BadRequestError, match=r"(?i)image|multimodal"):
            chat(server, CONVERSATIONS[0])
