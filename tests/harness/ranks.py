"""Long-lived processes, started through the launcher, that run one job after another.

Starting Megatron costs seconds and a tiny job a fraction of one, so tests share the processes.
Jobs and results travel as files.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    """What each rank returned or raised, and what rank 0 printed."""

    values: list
    errors: list
    log: str


def launcher(ranks):
    """The launcher's command, on GPUs where there are enough."""
    return ["-m", "megatron_muon", *(["--cpu"] if torch.cuda.device_count() < ranks else [])]


def rank_environment(rank, size):
    return {
        **os.environ,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "OMP_NUM_THREADS": "1",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }


def publish(path, value):
    """Write a file that another process sees whole or not at all."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(value))
    partial.rename(path)


class Ranks:
    def __init__(self, size, folder):
        self.size = size
        self.folder = folder
        self.jobs = 0
        command = [sys.executable, *launcher(size), str(ROOT / "tests/harness/worker.py"), folder]
        # On the CPU one process imports Megatron and forks the other ranks. CUDA cannot fork.
        forks = "--cpu" in command
        self.processes = []
        for rank in range(1 if forks else size):
            with open(folder / f"start.{rank}.log", "w") as log:
                process = subprocess.Popen(
                    [*command, *["--fork"] * forks],
                    env=rank_environment(rank, size),
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self.processes.append(process)

    @property
    def alive(self):
        return all(process.poll() is None for process in self.processes)

    def attempt(self, function, *args, timeout=240, **kwargs):
        """Call `function(store, *args, **kwargs)` on every rank. A hang or a crash fails."""
        job = self.folder / f"job{self.jobs}"
        self.jobs += 1
        job.mkdir()
        publish(job / "call", (function, args, kwargs))
        results = [job / f"result{rank}" for rank in range(self.size)]
        deadline = time.monotonic() + timeout
        while not all(result.exists() for result in results):
            if any(result.exists() for result in results):
                deadline = min(deadline, time.monotonic() + 30)
            if time.monotonic() > deadline or not self.alive:
                self.stop()
                logs = sorted(job.glob("*.log")) or sorted(self.folder.glob("*.log"))
                tails = "\n".join(f"--- {log}\n{log.read_text()[-2500:]}" for log in logs)
                raise AssertionError(f"some ranks hung or died\n{tails}")
            time.sleep(0.02)
        values, errors = zip(*(pickle.loads(each.read_bytes()) for each in results), strict=True)
        for result in results:
            result.unlink()
        return Outcome(list(values), list(errors), (job / "0.log").read_text())

    def run(self, function, *args, **kwargs):
        outcome = self.attempt(function, *args, **kwargs)
        assert not any(outcome.errors), next(filter(None, outcome.errors))
        return outcome

    def stop(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
