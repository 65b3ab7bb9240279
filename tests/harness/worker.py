"""One rank of `Ranks`: runs jobs until its parent goes away."""

import gc
import itertools
import os
import pickle
import sys
import time
import traceback
from pathlib import Path

import torch.distributed as dist

from tests.harness.ranks import publish


def forget_job():
    """Leave the process as a new script would find it."""
    if "megatron.training" in sys.modules:
        from megatron.core.rerun_state_machine import destroy_rerun_state_machine
        from megatron.training import checkpointing, global_vars

        global_vars.unset_global_variables()
        destroy_rerun_state_machine()
        checkpointing._CHECKPOINT_VERSION = None
    if "megatron.core" in sys.modules:
        from megatron.core import parallel_state

        import megatron_muon

        parallel_state.destroy_model_parallel()
        megatron_muon.install(megatron_muon.MuonSettings())
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()


def fork_other_ranks():
    import megatron.training  # noqa: F401

    gc.freeze()
    for rank in range(1, int(os.environ["WORLD_SIZE"])):
        if os.fork() == 0:
            os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
            return


def main():
    if "--fork" in sys.argv:
        fork_other_ranks()
    folder, parent = Path(sys.argv[1]), os.getppid()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for number in itertools.count():
        job = folder / f"job{number}"
        while not (job / "call").exists():
            if os.getppid() != parent:
                return
            time.sleep(0.05)
        with open(job / f"{rank}.log", "w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        value = error = None
        try:
            function, args, kwargs = pickle.loads((job / "call").read_bytes())
            value = function(dist.FileStore(str(job / "store"), size), *args, **kwargs)
        except (Exception, SystemExit):
            error = traceback.format_exc()
            print(error)
        sys.stdout.flush()
        publish(job / f"result{rank}", (value, error))
        forget_job()
        gc.freeze()


if __name__ == "__main__":
    main()
