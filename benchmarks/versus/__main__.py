"""Times Eightfold's GEMM and attention beside their peers, checks each result, and writes JSON and a chart.

python -m benchmarks.versus --peers FOLDER

FOLDER holds what vLLM 0.34's wheel has of them: `deep_gemm/`, `_C_stable_libtorch.abi3.so`, `scalar_type.py`
and `_vllm_fa3_C.abi3.so`. Any may be missing; cuBLASLt and cuDNN come with PyTorch.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from benchmarks.versus import chart, report
from eightfold.errors import EightfoldError


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.versus", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--peers", type=Path, action="append", default=[], metavar="FOLDER", help="may be repeated")
    add("--arch", help="run an older GPU's code path; sm_80 gives the weight-only rows beside Marlin")
    add(
        "--only",
        type=re.compile,
        default="",
        metavar="REGEX",
        help="rows by name: gemm, int4, odd, unseen, prefill, decode",
    )
    add("--out", type=Path, default=Path("build/versus"), help="the folder for results.json and chart.svg")
    add(
        "--phase",
        choices=["warm-up", "measure", "report"],
        help="just one: warm-up compiles and holds trials, and may share the GPU; report reads results.json",
    )
    return parser.parse_args()


def run(flags: argparse.Namespace, file: Path) -> None:
    from benchmarks.versus.measure import Selection, measure, warm_up

    sys.path += [str(folder.resolve()) for folder in flags.peers]
    selection = Selection(flags.arch, flags.only.pattern)
    if flags.phase != "measure":
        warm_up(selection)
    if flags.phase == "warm-up":
        return
    results = None
    for results in measure(selection):
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(".draft")
        draft.write_text(json.dumps(results, indent=1) + "\n")
        draft.replace(file)
        print(*report.describe(results["rows"][-1]), sep="\n", flush=True)
    if results is None:
        raise EightfoldError(f"No row's name matches {selection.pattern!r}.")


def main() -> None:
    flags = parse_flags()
    file = flags.out / "results.json"
    try:
        if flags.phase != "report":
            run(flags, file)
        if flags.phase != "warm-up":
            results = json.loads(file.read_text())
            print("", *report.summary(results), sep="\n")
            if picture := chart.draw(results):
                (flags.out / "chart.svg").write_text(picture)
    except (EightfoldError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
