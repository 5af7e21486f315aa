"""Seconds from process start to the first token, with empty caches and then with warm ones.

python benchmarks/start_up.py MODEL [ARCH]

It uses dummy weights, so disk speed does not count. Trials, graph capture and the canary are included.
"""

import os
import subprocess
import sys
import tempfile
import time

FIRST_TOKEN = """
import sys
from eightfold import LLM, SamplingParams
llm = LLM(sys.argv[1], load_format="dummy", arch=sys.argv[2] or None)
print(llm.generate(list(range(512)), SamplingParams(max_tokens=1))[0].outputs[0].token_ids, flush=True)
"""


def main(model: str, arch: str = "") -> None:
    with tempfile.TemporaryDirectory() as root:
        caches = {
            name: f"{root}/{name}" for name in ("EIGHTFOLD_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
        }
        for state in ("empty", "warm"):
            start = time.perf_counter()
            command = [sys.executable, "-c", FIRST_TOKEN, model, arch]
            with subprocess.Popen(command, env=os.environ | caches, stdout=subprocess.PIPE) as process:
                if not process.stdout.readline():
                    raise SystemExit("the engine did not start")
                print(f"{state} caches: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
