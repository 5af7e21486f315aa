"""A smaller model with the same vocabulary, which decodes ahead of the target."""

import torch
from torch import Tensor

from eightfold.checkpoint.source import WeightSource
from eightfold.dispatch import Plan
from eightfold.kernels.rowwise.op import TokenIds
from eightfold.layers.aligned import aligned_rows
from eightfold.layers.step import Step
from eightfold.models.config import ModelConfig
from eightfold.models.decoder import Decoder
from eightfold.models.drafts.proposer import DraftBatch, Proposer, TargetPass
from eightfold.models.drafts.vocabulary import DraftLMHead, within
from eightfold.models.parallel_config import ParallelConfig


class ModelProposer(Proposer):
    """It makes one pass for each draft token, and none in a step that drafts nothing.

    So it runs a prompt, and whatever else it has skipped, in `catch_up`. After a verify step, its cache has
    every accepted token but perhaps the last draft token, which it never ran. After any other step it lacks
    that step's last token. So `propose` starts one position early.
    """

    def __init__(self, config: ModelConfig, target: Decoder, source: WeightSource) -> None:
        self._model = Decoder(config, source, target.fp8_cache, ParallelConfig(target.parallel.experts))
        head, _ = self._model.lm_head.for_draft(fp8=False)
        self._head = DraftLMHead(target, head, torch.arange(config.vocabulary))
        self._has_fewer_tokens = config.vocabulary < target.config.vocabulary
        self.mixers = [block.mixer for block in self._model.blocks]
        self.size = self._model.size

    def bind(self, plan: Plan, max_tokens: int, max_rows: int) -> None:
        self._model.bind_passes(plan, max_tokens, max_rows)
        self._head.bind(plan, max_rows)

    def load(self, context: int) -> None:
        self._model.load(context, advance=lambda _: None)
        self._head.load()

    def allocate(self, slots: int, max_tokens: int, context: int) -> None:
        self._observed = torch.zeros(max_tokens, dtype=torch.int32, device=self._model.device.torch)

    def observe(self, target: TargetPass) -> None:
        pool, places = target.token_ids
        torch.index_select(pool, 0, places, out=self._observed[: len(places)])

    def catch_up(self, token_ids: TokenIds, step: Step) -> None:
        self._run(token_ids, step)

    def propose(self, batch: DraftBatch, count: int) -> Tensor:
        previous = self._observed.index_select(0, batch.rows)[:, None]
        if count == 0:
            return previous[:, :0]
        normed = self._run(*batch.make_step(torch.cat([previous, batch.token_ids[:, None]], dim=1), -1))
        drafts = [self._head(aligned_rows(normed[1::2]))[:, None]]
        for offset in range(1, count):
            drafts.append(self._head(self._run(*batch.make_step(drafts[-1], offset)))[:, None])
        return torch.cat(drafts, dim=1)

    def _run(self, token_ids: TokenIds, step: Step) -> Tensor:
        if self._has_fewer_tokens:
            token_ids = within(self._model.config.vocabulary, token_ids)
        return self._model(token_ids, step, step.caches)
