"""Requests with extreme and ill-matched values, made from a running server's own schemas."""

import copy
import math
import random
import re
from dataclasses import dataclass

from tests.conftest import HOST

VOCABULARY = 49152
QUESTION = "Thanks, bye!"
MESSAGES = [{"role": "user", "content": QUESTION}]
PROMPT = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
_NATIVE = {"sampling_params": {"max_new_tokens": 2}}
_OLLAMA = {"stream": False, "options": {"num_predict": 2}}

# A request that each route serves. A host has only some of these routes.
ROUTES = {
    "/v1/completions": {"prompt": PROMPT, "max_tokens": 2},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/chat/completions/batch": {"messages": [MESSAGES], "max_tokens": 2},
    "/v1/responses": {"input": QUESTION, "max_output_tokens": 4},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2},
    "/generative_scoring": {"query": "Say", "items": [" yes"], "label_token_ids": [5, 6]},
    "/v1/score": {"query": "Say", "items": [" yes"], "label_token_ids": [5, 6]},
    "/generate": {"text": PROMPT, **_NATIVE},
    "/vertex_generate": {"instances": [{"text": PROMPT}], "parameters": _NATIVE},
    "/api/chat": {"messages": MESSAGES, **_OLLAMA},
    "/api/generate": {"prompt": PROMPT, **_OLLAMA},
}
if HOST == "sglang":  # vLLM has these too, but only for models trained to decide.
    ROUTES["/v1/decisions"] = {
        "input": QUESTION,
        "questions": [{"type": "yes_no", "id": "5", "question": "Is it polite?"}],
    }
    ROUTES["/v1/systemone"] = {
        "state": QUESTION,
        "questions": {"5": {"type": "noul", "instructions": "Is it polite?"}},
    }

# Most faults need two fields, so each value is also tried beside those of these that a route has.
COMPANIES = [
    {},
    {"n": 2, "min_tokens": 2, "logprobs": 1, "return_logprob": True, "stream": True}
    | {"sampling_params.n": 2, "sampling_params.min_new_tokens": 2},
    {"sampling_params.max_new_tokens": 0, "return_logprob": True, "token_ids_logprob": [5]}
    | {"use_beam_search": True, "n": 2, "echo": True},
    {"sampling_params.beam_width": 2, "presence_penalty": 0.5},
]

INTEGERS = [-(2**63) - 1, -5, -1, 0, 1, 3, VOCABULARY - 1, VOCABULARY, 2**31, 2**63 - 1, 2**64 - 1]
INTEGERS += [2**70]
NUMBERS = [-1e300, -1.0, 0.0, 1e-300, 1e-40, 0.5, 2.0, 3e38, 1e300, 10**400, math.inf, math.nan]
STRINGS = ["", " ", "(", "\0", "\ud800", "5", "é" * 300]
OF_ANY_TYPE = [None, True, -1, 1.5, "(", [], [None], [[1]], {}, {"5": "("}]
LONG_LIST = 1100
_DEEPEST = 5

# Such a field gets nothing that could name another machine, or a file.
_ADDRESS = re.compile(r"url|uri|host|path|ipc|(^|_)port|^(image|video|audio|file)(s|_data)?$")
# A null there is no limit, and a reply could then take minutes.
_LIMITS_LENGTH = re.compile(r"max_(new_|output_)?tokens|num_predict|options")
_REMOTE_TOOL = re.compile(r"web_search|web_fetch|'mcp'")  # which a host may call by itself


@dataclass(frozen=True)
class Change:
    path: tuple[str, ...]  # of the field that is set
    value: object
    inner: tuple[str, ...] = ()  # the fields within the value that lead to its odd part


@dataclass(frozen=True)
class Case:
    route: str
    changes: tuple[Change, ...]

    def body(self, model):
        body = copy.deepcopy(ROUTES[self.route])
        if self.route != "/generate":
            body["model"] = model
        for change in sorted(self.changes, key=lambda change: -len(change.path)):
            owner = body
            for name in change.path[:-1]:
                owner = owner.setdefault(name, {})
            name, value = change.path[-1], copy.deepcopy(change.value)
            if isinstance(value, dict) and isinstance(owner.get(name), dict):
                value = owner[name] | value  # so that the length limit stays
            owner[name] = value
        return body

    def names(self):
        return {name for change in self.changes for name in (change.path[-1], *change.inner)}

    def __str__(self):
        changes = (f"{'.'.join(each.path)}={each.value!a:.200}" for each in self.changes)
        return f"{self.route} {' '.join(changes)}"


class Schemas:
    def __init__(self, server):
        self._url = server.url
        self._port = server.port
        document = server.http.get("/openapi.json").raise_for_status().json()
        self._named = document["components"]["schemas"]
        self.bodies = {}
        for route, methods in document["paths"].items():
            content = methods.get("post", {}).get("requestBody", {}).get("content", {})
            if "application/json" in content:
                self.bodies[route] = self._resolve(content["application/json"]["schema"])

    def changes(self, route):
        """For each field of `route`, every change to try."""
        fields = {(name,): schema for name, schema in self.bodies[route]["properties"].items()}
        if HOST == "sglang" and route == "/generate":
            fields |= {("sampling_params", name): each for name, each in _sglang_sampling().items()}
        if route == "/vertex_generate":  # It takes those of /generate.
            native = self.bodies["/generate"]["properties"]
            fields |= {("parameters", name): each for name, each in native.items()}
        if route.startswith("/api/"):  # Its schema leaves these open.
            fields |= {("options", name): each for name, each in _OLLAMA_OPTIONS.items()}
        found = {}
        for path, schema in fields.items():
            values = list(self._values(schema, path[-1], 0))
            if not _ADDRESS.search(path[-1]):
                values += [(value, ()) for value in OF_ANY_TYPE]
            if _LIMITS_LENGTH.fullmatch(path[-1]):
                values = [(value, inner) for value, inner in values if value is not None]
            distinct = {repr(value): Change(path, value, inner) for value, inner in values}
            found[path] = [each for key, each in distinct.items() if not _REMOTE_TOOL.search(key)]
        return found

    def _resolve(self, schema):
        if schema is True:
            return {}
        return self._named[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def _values(self, schema, name, depth):
        """Pairs of a value that is odd in one place, and the fields that lead there."""
        schema = self._resolve(schema)
        kind = schema.get("type")
        if depth > _DEEPEST:
            return
        if options := schema.get("anyOf") or schema.get("oneOf"):
            for option in options:
                yield from self._values(option, name, depth)
        elif kind == "array":
            yield [], ()
            item = schema.get("items", {})
            for value, inner in self._values(item, name, depth + 1):
                yield [value], inner
            if self._resolve(item).get("type") == "integer" and not _ADDRESS.search(name):
                yield list(range(LONG_LIST)), ()
        elif "properties" in schema:
            plain = self._plain(schema, name, depth)
            for field, each in schema["properties"].items():
                for value, inner in self._values(each, field, depth + 1):
                    yield {**plain, field: value}, (field, *inner)
        elif kind == "object":
            yield {}, ()
            entry = schema.get("additionalProperties") or {}
            for value, inner in self._values(entry, name, depth + 1):
                yield {"5": value}, inner
            if not _ADDRESS.search(name):
                plain = self._plain(entry, name, depth)
                for key in ("-1", str(VOCABULARY), str(2**70), "(", "\ud800"):
                    yield {key: plain}, ()
            if self._resolve(entry).get("type") == "number":
                yield dict.fromkeys(map(str, range(LONG_LIST)), 1), ()
        else:
            yield from ((value, ()) for value in self._scalars(schema, name))

    def _scalars(self, schema, name):
        kind = schema.get("type")
        if "const" in schema or "enum" in schema:
            return schema.get("enum") or [schema["const"]]
        if kind in ("boolean", "null"):
            return [True, False] if kind == "boolean" else [None]
        if _ADDRESS.search(name):
            return [self._port] if kind == "integer" else [f"{self._url}/health"]
        if name in (
            "min",
            "max",
        ):  # A grammar that repeats 50,000 times is valid, and takes minutes.
            return [each for each in INTEGERS if each not in (VOCABULARY - 1, VOCABULARY)]
        by_kind = {"integer": INTEGERS, "number": NUMBERS, "string": STRINGS}
        return by_kind.get(kind, [2**70, math.nan, "\ud800", *OF_ANY_TYPE])

    def _plain(self, schema, name, depth):
        """An ordinary value."""
        schema = self._resolve(schema)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return self._plain(options[0], name, depth)
        is_scalar = schema.get("type") not in ("object", "array")
        if is_scalar and ("const" in schema or "enum" in schema or _ADDRESS.search(name)):
            return self._scalars(schema, name)[0]
        if "properties" in schema and depth <= _DEEPEST:
            fields = schema["properties"]
            wanted = [each for each in fields if each in (*schema.get("required", ()), "type")]
            return {each: self._plain(fields[each], each, depth + 1) for each in wanted}
        by_kind = {"string": "yes", "boolean": False, "array": [], "object": {}, "null": None}
        return by_kind.get(schema.get("type"), 1)


def cases(schemas, seed, values_per_field, mixtures_per_route):
    """Each field alone with some of its values, then several fields at once, in a seeded order."""
    rng, found = random.Random(seed), []
    for route in ROUTES:
        if route not in schemas.bodies:
            continue
        changes = schemas.changes(route)
        companies = {
            repr(company): company for company in (_company(each, changes) for each in COMPANIES)
        }
        for path, options in changes.items():
            alone = [
                Case(route, (*(each for each in company if each.path != path), change))
                for company in companies.values()
                for change in options
            ]
            found += rng.sample(alone, min(values_per_field, len(alone)))
        # Most values of the wrong type would end a mixture before it reached the engine.
        typed = [
            [each for each in options if each.value is True or each.value not in OF_ANY_TYPE]
            for options in changes.values()
        ]
        typed = [options for options in typed if options]
        for _ in range(mixtures_per_route):
            mixed = rng.sample(typed, min(rng.randint(2, 4), len(typed)))
            found.append(Case(route, tuple(rng.choice(options) for options in mixed)))
    rng.shuffle(found)
    return found


def _company(values, fields):
    changes = (Change(tuple(name.split(".")), value) for name, value in values.items())
    return [change for change in changes if change.path in fields]


_OLLAMA_OPTIONS = {
    **{name: {"type": "integer"} for name in ("num_predict", "top_k", "seed")},
    **{name: {"type": "number"} for name in ("temperature", "top_p")},
    **{name: {"type": "number"} for name in ("presence_penalty", "frequency_penalty")},
    "stop": {"type": "array", "items": {"type": "string"}},
}


def _sglang_sampling():
    """The route's schema leaves `sampling_params` open, so they come from the class behind it."""
    import msgspec
    from sglang.srt.sampling.sampling_params import SamplingParams

    return {
        field.name: msgspec.json.schema(field.type) if field.name != "watermark" else {}
        for field in msgspec.structs.fields(SamplingParams)
    }
