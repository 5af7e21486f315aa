import json

import pytest

from tests.support.drafts import always
from tests.support.server import Server

pytestmark = pytest.mark.slow


def test_accepted_drafts_are_streamed_and_counted(tiny):
    config = json.dumps(always(4, prompt_lookup_max=2))
    with Server(tiny.folder, "--speculative-config", config) as server:
        letter = server.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"][-1]
        events = server.complete([1, 2], temperature=0, max_tokens=18, logit_bias={letter: 100}, stream=True)
        assert "".join(event.choices[0].text for event in events) == "a" * 18
        server.wait_until_idle()
        names = "drafts", "draft_tokens", "accepted_tokens"
        assert [server.metric(f"spec_decode_num_{name}_total") for name in names] == [3, 12, 12]
        assert server.metric("spec_decode_num_accepted_tokens_per_pos_total", position="3") == 3
        assert "Speculative decoding: ngram, up to 4 draft tokens a step, fixed by batch size." in server.log
