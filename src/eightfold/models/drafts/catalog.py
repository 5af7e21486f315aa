"""From a `speculative_config` to the method that serves it."""

from eightfold.checkpoint.source import WeightSource
from eightfold.config.speculative_config import SpeculativeConfig
from eightfold.errors import EightfoldError
from eightfold.kernels.ngram.op import NgramProblem
from eightfold.models.decoder import Decoder, Draft
from eightfold.models.drafts.ngram import NgramProposer
from eightfold.models.drafts.proposer import Proposer


def read_draft(config: SpeculativeConfig) -> Draft:
    if config.method != "ngram":
        raise EightfoldError("Of the speculative methods, only ngram is supported.")
    if config.num_speculative_tokens is None:
        raise EightfoldError("speculative_config needs num_speculative_tokens, the most tokens to draft.")
    shortest, longest = config.ngram_sizes

    def declare(target: Decoder, _: WeightSource) -> Proposer:
        problem = NgramProblem(dtype=target.dtype, shortest=shortest, longest=longest)
        return NgramProposer(problem, target.device.torch)

    return Draft(config, declare)
