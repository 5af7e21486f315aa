"""Checks that the trials and the canary reject no correct kernel at a real model's widths, or else exits 1.

python benchmarks/false_alarms.py MODEL [SEEDS]

The model is cut to four layers, and has dummy weights. Each seed gives different weights and trial inputs.
"""

import logging
import sys
from contextlib import nullcontext

import torch

from eightfold import LLM
from eightfold.dispatch.trial.run import Job, run_trial


def alarms_in(model: str, seed: int) -> list[str]:
    notices: list[str] = []
    handler = logging.Handler()
    handler.emit = lambda record: notices.append(record.getMessage())
    logging.getLogger("eightfold").handlers = [handler]
    small = {"hf_overrides": {"num_hidden_layers": 4}, "max_model_len": 4096, "num_gpu_blocks_override": 512}
    with LLM(model, load_format="dummy", skip_tokenizer_init=True, seed=seed, **small) as llm:
        alarms = [notice for notice in notices if "aside" in notice or "canary" in notice]
        bindings = [binding for binding in llm.plan if not binding.is_last_resort]
        for binding in bindings:
            job = Job(binding.op, binding.kernel, binding.problem, llm.plan.device, seed)
            with torch.inference_mode():
                fault = run_trial(job, nullcontext).fault
            if fault:
                alarms.append(f"{binding.op.name} {binding.kernel.name}: {fault}")
        print(
            f"{model}, seed {seed}: {len(bindings)} trials and the canary, {len(alarms)} alarms", flush=True
        )
    return alarms


def main(model: str, seeds: str = "5") -> None:
    alarms = [alarm for seed in range(int(seeds)) for alarm in alarms_in(model, seed)]
    sys.exit("\n".join(alarms) or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
