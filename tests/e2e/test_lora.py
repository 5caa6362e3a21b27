"""Adapters by the host's own flags and routes."""

import re
import shutil

import pytest

from tests import oracle
from tests.e2e.scheduling_checks import prompt
from tests.e2e.server import Server, launcher, refusal
from tests.e2e.test_gpu_kernels import interpreted
from tests.models import adapters
from tests.models.families import save

pytestmark = pytest.mark.slow
PROMPT = prompt(70)


def ask(server, adapter, count=12, **options):
    return server.generate(PROMPT, count, adapter=adapter, **options)


def check(server, adapter, model):
    output = ask(server, adapter)
    oracle.check_greedy(model, PROMPT, output.tokens, output.logprobs)
    return output


def written(folder, names, **sizes):
    base = save(folder / "base", "llama", vocab_size=2003, **sizes)
    options = {"a": adapters.PATTERNS, "b": {"target_modules": ["q_proj", "v_proj"]}}
    models = {n: adapters.write(base, folder / n, ord(n), **options.get(n, {})) for n in names}
    return str(base), {None: oracle.load(base), **models}


@pytest.mark.parametrize("ranks", [1, 2])
def test_adapters_come_and_go(tmp_path, ranks):
    base, models = written(tmp_path, "abcd")
    args, env = launcher().lora_options({name: tmp_path / name for name in "abc"}, slots=2)
    options = {"dtype": "float32", "context": 384, "chunk": 48, "ranks": ranks}
    with Server(model=base, args=args, env=env, **options) as server:
        assert server.active["model"] == "Llama"
        names = [None, *"abc"]
        alone = {name: check(server, name, models[name]) for name in names}
        assert len({tuple(each.logprobs) for each in alone.values()}) == len(names)

        # More adapters than slots, from the prefix cache, and then in steady decode.
        crowd = [{"prompt": PROMPT, "max_tokens": 12, "adapter": name} for name in names * 3]
        together = server.generate_together(crowd)
        assert together == [alone[name] for name in names * 3]
        assert all(each.cached_tokens for each in together)
        steady = server.generate_together([{**each, "logprobs": None} for each in crowd])
        assert [each.tokens for each in steady] == [each.tokens for each in together]
        assert "atom: steady decode is in use" in server.log

        # Another version, with the same name and path.
        shutil.copytree(tmp_path / "d", tmp_path / "a", dirs_exist_ok=True)
        launcher().reload_adapter(server, "a", tmp_path / "a")
        assert not check(server, "a", models["d"]).cached_tokens

        adapters.write(base, tmp_path / "dora", use_dora=True)
        for name, cause in (("dora", "use_dora"), ("base", "adapter_config.json")):
            body = {"lora_name": "bad", "lora_path": str(tmp_path / name)}
            reply = server.http.post(launcher().LOAD_ADAPTER, json=body)
            assert reply.status_code == 400 and cause in reply.text
        server.http.post(launcher().UNLOAD_ADAPTER, json={"lora_name": "c"}).raise_for_status()
        assert ask(server, "b") == alone["b"] and server.health() == 200


def test_a_bad_adapter_stops_start_up(tmp_path):
    base, _ = written(tmp_path, "")
    adapters.write(base, tmp_path / "wide", r=40)
    args, env = launcher().lora_options({"wide": tmp_path / "wide"}, slots=2)
    assert re.search("'wide'.* has rank 40", refusal(model=base, context=384, args=args, env=env))


def test_adapters_in_the_gpu_runners_graphs(tmp_path):
    base, models = written(tmp_path, "ab", num_hidden_layers=1)
    args, _ = launcher().lora_options({name: tmp_path / name for name in "ab"}, slots=2)
    with interpreted(base, "triton", "gpu runner", *args) as server:
        crowd = [{"prompt": PROMPT[:9], "max_tokens": 5, "adapter": name} for name in models]
        outputs = server.generate_together(crowd)
        assert re.search(r"replayed a graph of .*shrink", server.log)
    for model, output in zip(models.values(), outputs, strict=True):
        oracle.check_greedy(model, PROMPT[:9], output.tokens, output.logprobs)
