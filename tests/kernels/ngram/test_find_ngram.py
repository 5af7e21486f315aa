import pytest
import torch

from eightfold.kernels.ngram.op import FIND_NGRAM, NO_MATCH, NgramProblem, find_ngram
from tests.support.drafts import always, draft_counts
from tests.support.engines import generate, greedy, on_cpu
from tests.support.kernels import assert_agrees


@pytest.mark.parametrize(
    ("text", "sizes", "end"),
    [
        ("abc-bc-c-abc", (1, 5), 2),
        ("abc-bc-c-abc", (1, 2), 5),
        ("abc-bc-c-abc", (1, 1), 7),
        ("abc-bc-c-abc", (4, 5), NO_MATCH),
        ("aaaa", (2, 9), 2),
        ("a", (1, 3), NO_MATCH),
    ],
)
def test_the_longest_match_wins_and_then_the_latest(text, sizes, end):
    history = torch.tensor([[0] * 20, [*text.encode().ljust(20, b"c")]], dtype=torch.int32)
    assert find_ngram(history, torch.tensor([1]).int(), torch.tensor([len(text) - 1]), *sizes).item() == end


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1, 1), (2, 7)])
def test_the_kernel_agrees(sizes, device, half):
    assert_agrees(
        FIND_NGRAM, NgramProblem(dtype=half, shortest=sizes[0], longest=sizes[1]), device, tokens=12
    )


def test_a_loop_is_drafted_past_the_end_of_the_text_and_no_match_is_no_draft(tiny):
    llm = on_cpu(tiny.folder, speculative_config=always(4, prompt_lookup_max=2))
    assert generate(llm, [[1, 2, 3]], greedy(18, logit_bias={9: 100})) == [[9] * 18]
    # The third 9 ends the first match. Each of three steps then yields five.
    assert draft_counts(llm) == {
        "drafts": 3,
        "draft_tokens": 12,
        "verified_tokens": 12,
        "accepted_tokens": 12,
        "verified_tokens_per_pos": [3] * 4,
        "accepted_tokens_per_pos": [3] * 4,
    }
