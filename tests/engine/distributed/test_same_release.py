"""Machines must run the same code, wherever each has it installed."""

import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import eightfold
from eightfold import EightfoldError
from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.hardware.device import CPU
from eightfold.dispatch.trial.fingerprint import release_digest
from eightfold.engine.distributed.agreement import require_same_setup
from eightfold.engine.startup.model_spec import read_spec


@pytest.fixture
def copy(tmp_path):
    """The package, as installed on another machine."""
    bytecode = shutil.ignore_patterns("__pycache__", ".*")
    return shutil.copytree(Path(eightfold.__file__).parent, tmp_path / ".venv/eightfold", ignore=bytecode)


def files_of(package):
    return sorted(path for path in package.rglob("*") if path.is_file() and path.name != "py.typed")


def meet(package, tiny):
    """Rank 0 runs this package, and rank 1 runs `package`. Returns what each of them reported."""
    spec = read_spec(EngineOptions(model=tiny.folder), CPU)
    reported = []

    def exchange(facts):
        reported.append(facts)
        return reported

    control = mock.Mock(exchange=exchange)
    require_same_setup(control, spec)
    with mock.patch(
        "eightfold.engine.distributed.agreement.release_digest", partial(release_digest, package)
    ):
        require_same_setup(control, spec)
    return reported


def test_other_engine_code_is_refused(copy, tiny):
    with (copy / "engine/engine.py").open("a") as file:
        file.write("PATCHED = True\n")
    with pytest.raises(EightfoldError, match=r"like releases of Eightfold, but rank 0 has .* rank 1 has"):
        meet(copy, tiny)


@pytest.mark.slow
def test_every_file_of_the_package_counts(copy):
    digests = [release_digest(copy)]
    for path in files_of(copy):
        path.unlink()
        digests.append(release_digest(copy))
    assert len(set(digests)) == len(digests) > 100


def test_a_files_name_counts(copy):
    (copy / "errors.py").rename(copy / "errors2.py")
    assert release_digest(copy) != release_digest()


def test_line_endings_bytecode_and_editors_files_do_not_count(copy, tiny):
    for path in files_of(copy):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    for name in ("__pycache__/ops.cpython-313.pyc", ".ipynb_checkpoints/ops.py", "._ops.py", "ops.py~"):
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text("not the package's")
    first, second = meet(copy, tiny)
    assert first == second
