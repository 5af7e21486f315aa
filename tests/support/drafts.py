"""Speculation in tests."""

from unittest import mock

import torch

from eightfold.models.drafts.ngram import NgramProposer
from tests.support.internals import kv_caches, model_of


def always(drafts, method="ngram", **rest):
    """A speculative_config whose draft length is fixed."""
    lengths = {"num_speculative_tokens": drafts, "num_speculative_tokens_per_batch_size": [(1, 999, drafts)]}
    return {"method": method} | lengths | rest


def draft_counts(llm):
    """By the metrics' names, without their common start."""
    return {
        metric.name.removeprefix("vllm:spec_decode_num_"): getattr(metric, "value", None)
        or getattr(metric, "values", 0)
        for metric in llm.get_metrics()
        if "spec_decode" in metric.name
    }


def recorded_drafts(llm):
    """From now on, the list gets (position of the newest token, drafts) for each sequence that drafts."""
    proposer, seen = model_of(llm).proposer, []
    propose = proposer.propose

    def recording(batch, count):
        drafts = propose(batch, count)
        seen.extend(each for each in zip(batch.lengths.tolist(), drafts.tolist(), strict=True) if all(each))
        return drafts

    proposer.propose = recording
    return seen


def oracle(texts):
    """Inside, the method "ngram" drafts from these texts, and errs at three positions in eleven."""

    class Oracle(NgramProposer):
        def admit(self, slot, token_ids):
            start = token_ids.tolist()
            text = next((text for text in texts if text[: len(start)] == start), start)
            super().admit(slot, token_ids.new_tensor(text))

        def propose(self, batch, count):
            positions = batch.lengths[:, None] + torch.arange(1, 1 + count, device=self._device)
            right = self._history[batch.slots[:, None], positions]
            errs = (positions % 11 < 2) | (positions % 11 == 8)
            return right ^ errs

    return mock.patch("eightfold.models.drafts.catalog.NgramProposer", Oracle)


def recorded_draft_passes(llm):
    """From now on, the list gets the count of rows of each pass of a draft model."""
    proposer, seen = model_of(llm).proposer, []
    run = proposer._run

    def recording(token_ids, step):
        seen.append(len(step.positions))
        return run(token_ids, step)

    proposer._run = recording
    return seen


def poison_caches(llm, pages):
    """Memory that was never written may hold NaN."""
    with torch.inference_mode():
        for part in (part for cache in kv_caches(llm) for part in cache[:2]):
            part[:pages] = torch.nan
