"""What the engine advises when the KV cache is too small."""

import pytest

from eightfold.config.engine_options import EngineOptions
from eightfold.engine.runner.limits import Limits
from eightfold.engine.startup.memory import MemoryBudget
from eightfold.engine.startup.model_spec import read_spec
from eightfold.errors import EightfoldError
from tests.support.previews import H100


@pytest.mark.parametrize(("utilization", "is_advised"), [(0.9, True), (0.98, False)])
def test_a_higher_utilization_is_advised_only_while_there_is_some_to_gain(utilization, is_advised, tiny):
    options = EngineOptions(model=tiny.folder, gpu_memory_utilization=utilization)
    model = read_spec(options, H100).with_stored_weights()
    with pytest.raises(EightfoldError, match="holds 0 tokens") as raised:
        MemoryBudget(options, H100).fit_context(model, Limits(64, 1, 64), pages=[0])
    assert ("--gpu-memory-utilization" in str(raised.value)) == is_advised
