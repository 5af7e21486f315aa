"""Gets a verdict for each job: from the cache, or else by compiling in parallel and running one by one."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

from eightfold.config.rules import positive_number
from eightfold.console import progress
from eightfold.dispatch.hardware.device import Device
from eightfold.dispatch.op import Kernel, no_objections
from eightfold.dispatch.trial.child import IN_TRIAL, Action, TrialProcess, new_log
from eightfold.dispatch.trial.fingerprint import fingerprint
from eightfold.dispatch.trial.pickling import pack
from eightfold.dispatch.trial.run import Job
from eightfold.dispatch.trial.verdicts import Verdict, VerdictCache, verdict_key
from eightfold.errors import summarize

_DEFAULT_TIMEOUT = 60.0
_TIMEOUT = positive_number(86_400).before(float)
_MAX_COMPILERS = 12
_JOBS_PER_COMPILER = 3  # starting a compiler process takes about as long as this many compiles


class Trials:
    def __init__(self, device: Device, *, quiet: bool = False) -> None:
        self.device = device
        self._quiet = quiet
        self._timeout = _read_timeout()
        self._cache = VerdictCache()
        self._runner = TrialProcess(device, self._timeout)
        self._log: Path | None = None

    def applies_to(self, kernel: Kernel) -> bool:
        """Whether the kernel needs a trial.

        On a CPU the built-in kernels are PyTorch itself. For an absent GPU, only they can be compiled.
        """
        if IN_TRIAL in os.environ:  # a kernel on trial that calls `eightfold.ops` is judged as a whole
            return False
        return not self.device.absent if kernel.third_party else self.device.is_gpu

    def judge(self, jobs: list[Job], source_of: Callable[[Kernel], str] = fingerprint) -> list[Verdict]:
        """A kernel that picks among several binaries passes only if each of them does too."""
        sources = {kernel: source_of(kernel) for kernel in {job.kernel for job in jobs}}
        variants: dict[Job, list[Job]] = {job: [] for job in jobs}
        for job in variants:
            for kernel in job.kernel.variants(job.problem, self.device):
                variants[job].append(job._replace(kernel=kernel))
                sources[kernel] = sources[job.kernel]
        verdicts = self._judge_each([each for job in variants for each in (job, *variants[job])], sources)

        def overall(job: Job) -> Verdict:
            if not verdicts[job].fault:
                for variant in variants[job]:
                    verdict = verdicts[variant]
                    if verdict.fault:
                        return replace(
                            verdict, fault=f"with the tiling {variant.kernel.tiling}, {verdict.fault}"
                        )
            return verdicts[job]

        return [overall(job) for job in jobs]

    def _judge_each(self, jobs: list[Job], sources: dict[Kernel, str]) -> dict[Job, Verdict]:
        def key(job: Job, whole_op: bool) -> str:
            problem = None if whole_op else job.problem
            return verdict_key(self.device, job.op_name, job.kernel.label, sources[job.kernel], problem)

        verdicts = {
            job: self._cached(key(job, whole_op=True)) or self._cached(key(job, whole_op=False))
            for job in jobs
        }

        def record(job: Job, verdict: Verdict) -> None:
            if verdict.fault:
                verdict = replace(verdict, log=str(self._log))
            verdicts[job] = verdict
            if verdict.lasting:
                self._cache.write(key(job, verdict.whole_op), verdict)

        if untried := [job for job, verdict in verdicts.items() if verdict is None]:
            self._try(untried, record)
        return {job: verdict or Verdict() for job, verdict in verdicts.items()}

    def time(self, job: Job, stopwatch: Callable[[Job], Sequence[float]]) -> Verdict:
        """Runs `stopwatch` in the trial process, for a job that has passed. Returns `Timed`, or the fault."""
        self._log = self._log or new_log()
        return self._ask(self._runner, "run", job._replace(stopwatch=stopwatch))

    def close(self) -> None:
        self._runner.stop()
        if self._log and self._log.exists() and not self._log.stat().st_size:
            self._log.unlink()
        self._log = None

    def _cached(self, key: str) -> Verdict | None:
        verdict = self._cache.read(key)
        if verdict and verdict.timeout and verdict.timeout < self._timeout:
            return None  # it hung under a shorter time limit, so it gets another try
        return verdict

    def _try(self, jobs: list[Job], record: Callable[[Job, Verdict], None]) -> None:
        self._log = self._log or new_log()
        crashed: dict[tuple[str, str], Verdict] = {}

        def ask(worker: TrialProcess, action: Action, job: Job) -> Verdict:
            # The label includes the tiling: a crash of one tiling says nothing about the others.
            kernel_id = job.op_name, job.kernel.label
            verdict = crashed.get(kernel_id) or self._ask(worker, action, job)
            if verdict.whole_op:
                crashed[kernel_id] = verdict
            return verdict

        ours = [job for job in jobs if not job.kernel.third_party and not job.kernel.library]
        compiled = self._compile(ours, ask)
        title = f"Trying {len(jobs)} kernels and shapes"
        if libraries := sorted({job.kernel.library for job in jobs if job.kernel.library}):
            title += f", and compiling those of {' and '.join(libraries)}"
        show = not self._quiet and not self.device.absent
        with progress(title, len(jobs), show=show) as advance:
            for job in jobs:
                verdict = compiled.get(job, Verdict())
                if not verdict.fault and not self.device.absent:
                    ran = ask(self._runner, "run", job)
                    verdict = replace(ran, matrix_instructions=verdict.matrix_instructions)
                record(job, verdict)
                advance(1)

    def _compile(
        self, jobs: list[Job], ask: Callable[[TrialProcess, Action, Job], Verdict]
    ) -> dict[Job, Verdict]:
        """The extra processes never touch the GPU, and are gone before anything runs on it."""
        if not jobs:
            return {}
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
        count = min(cores, _MAX_COMPILERS, math.ceil(len(jobs) / _JOBS_PER_COMPILER))
        extras = [TrialProcess(self.device, self._timeout) for _ in range(count - 1)]
        idle: SimpleQueue[TrialProcess] = SimpleQueue()
        for worker in (self._runner, *extras):
            idle.put(worker)

        def compile_one(job: Job) -> Verdict:
            worker = idle.get()
            try:
                return ask(worker, "compile", job)
            finally:
                idle.put(worker)
                advance(1)

        pool = ThreadPoolExecutor(count)
        try:
            with progress(f"Compiling for {self.device.arch}", len(jobs), show=not self._quiet) as advance:
                return dict(zip(jobs, pool.map(compile_one, jobs), strict=True))
        except BaseException:
            for worker in (self._runner, *extras):
                worker.cancel()
            extras.append(self._runner)
            self._runner = TrialProcess(self.device, self._timeout)
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            for worker in extras:
                worker.stop()

    def _ask(self, worker: TrialProcess, action: Action, job: Job) -> Verdict:
        assert self._log is not None
        try:
            # The child does not need the objections, and they may be impossible to pickle.
            packed = pack(job._replace(kernel=replace(job.kernel, objections=no_objections)))
        except Exception as error:
            remedy = "Define it in a module that can be imported"
            return Verdict(
                f"cannot be handed to the trial process: {summarize(error)}. {remedy}", lasting=False
            )
        return worker.ask(action, packed, self._log)


def _read_timeout() -> float:
    name = "EIGHTFOLD_TRIAL_TIMEOUT"
    return float(_TIMEOUT.check(name, os.environ.get(name) or _DEFAULT_TIMEOUT))
