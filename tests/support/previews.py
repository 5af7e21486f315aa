"""Comparing what `doctor` and `tune` plan for with what the engine would load."""

import shutil
from dataclasses import replace

import torch

from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch import Plan
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.engine.startup.model_spec import preview_ranks, read_spec
from eightfold.kernels.gemm.four_bit.codes import usual_table

H100 = absent_device("h100")


def with_usual_table(problem):
    """A config does not tell how its writer rounded a 4-bit table, or the type of 16-bit scales."""
    if not getattr(problem, "table", None):
        return problem
    scale_dtype = torch.bfloat16 if problem.scale_dtype == torch.float16 else problem.scale_dtype
    return replace(problem, table=usual_table(problem.table), scale_dtype=scale_dtype)


def size_and_problems(model):
    plan = Plan(H100)
    model.bind(plan, 8192, 256)
    return model.size, {(binding.op.name, with_usual_table(binding.problem)) for binding in plan}


def of_the_engine(folder, rank=0, **options):
    spec = read_spec(EngineOptions(model=folder, **options), H100, rank)
    return size_and_problems(spec.with_stored_weights())


def of_the_preview(folder, rank=0, **options):
    options = EngineOptions(model=folder, **options)
    (model,) = preview_ranks(read_spec(options, H100), options, [rank])
    return size_and_problems(model)


def without_weights(folder, target):
    """As a hub model is before its first start."""
    return shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors"))
