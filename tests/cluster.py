"""The multi-node suite: `sbatch … recipes/slurm/run.sbatch -m tests.cluster [PYTEST ARGS]`.

Every task becomes a worker, and the first also runs pytest, whose jobs then span the nodes.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist

from tests.harness.ranks import ROOT, Worker, launcher


def main():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    records = Path(f"slurm-{os.environ['SLURM_JOB_ID']}").resolve()
    folder = records / f"suite-{os.environ.get('SLURM_RESTART_COUNT', '0')}"
    folder.mkdir(parents=True, exist_ok=True)
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(*address, size, is_master=rank == 0)
    # Neighbouring ranks of a job go to different nodes, so its smallest group crosses them.
    store.set(f"task {rank}", f"{os.environ['SLURM_LOCALID']} {os.environ['SLURM_NODEID']}")
    places = [tuple(map(int, store.get(f"task {task}").split())) for task in range(size)]
    os.environ.update(
        CLUSTER_FOLDER=str(folder),
        CLUSTER_TASKS=str(size),
        CLUSTER_SLOT=str(sorted(places).index(places[rank])),
    )
    worker = Worker(launcher(1), folder)
    try:
        if rank == 0:
            report = records / "junit.xml"
            # pytest expands variables in this path, once; so a $ in the folder's name survives.
            os.environ["REPORT"] = str(report)
            options = ["-m", "cluster", "--junitxml=$REPORT", f"--basetemp={folder / 'tmp'}"]
            status = subprocess.call(
                [sys.executable, "-m", "pytest", *options, *sys.argv[1:]], cwd=ROOT
            )
            print(f"The JUnit report is {report}")
            (folder / "finished").touch()
            return status
        return worker.process.wait()
    finally:
        worker.stop()


if __name__ == "__main__":
    sys.exit(main())
