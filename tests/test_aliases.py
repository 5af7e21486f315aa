"""vLLM's import paths."""

import importlib
import subprocess
import sys

import pytest

import eightfold
from eightfold.aliases import PATHS


@pytest.mark.parametrize("path", PATHS)
def test_a_path_offers_the_same_objects_as_the_package(path):
    module = importlib.import_module(f"eightfold.{path}")
    for name in PATHS[path].split():
        value = getattr(module, name)
        assert getattr(eightfold, name, value) is value
    assert not hasattr(module, "PoolingParams")


def test_every_exported_name_exists():
    assert all(getattr(eightfold, name) for name in eightfold.__all__)


def test_other_paths_are_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("eightfold.v1.worker")


def modules_after(statement):
    script = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_a_path_can_be_reached_from_the_package_without_importing_it():
    paths = list(PATHS)
    statement = "import eightfold; " + ", ".join(f"eightfold.{path}" for path in paths)
    assert {f"eightfold.{path}" for path in paths} <= modules_after(statement)


def test_the_paths_alone_load_nothing():
    statement = "import " + ", ".join(f"eightfold.{path}" for path in PATHS)
    added = modules_after(statement) - modules_after("import eightfold")
    assert added == {f"eightfold.{path}" for path in PATHS}


def test_only_the_classes_that_run_a_model_in_this_process_load_torch():
    names = set(eightfold.__all__) - {"LLM", "LLMEngine", "reference", "register_kernel"}
    assert not {"torch", "transformers"} & modules_after(f"from eightfold import {', '.join(names)}")
