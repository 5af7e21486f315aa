"""What the tests of model families share."""

import json

import transformers

from tests.support.engines import logprob_errors, on_cpu, random_tokens
from tests.support.tiny import FP8, KV_SCALES

PROMPTS = [random_tokens(45), random_tokens(30, 1)]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}


def assert_matches(tiny, **options):
    llm = on_cpu(tiny.folder, **{"max_num_batched_tokens": 32} | options)
    assert logprob_errors(llm, tiny, PROMPTS, 4).abs().max() < 1e-3


def drop_from_config(tiny, *keys):
    path = tiny.folder / "config.json"
    values = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in keys}))


class FP8Cache(transformers.DynamicCache):
    def update(self, keys, values, *rest, **options):
        rounded = [
            (part / scale).clamp(-448, 448).to(FP8).float() * scale
            for part, scale in zip((keys, values), KV_SCALES, strict=True)
        ]
        return super().update(*rounded, *rest, **options)
