"""Trains with checkpoints: `failing_job.py OUT [FAULT]`, where rank 1 meets the fault."""

import os
import signal
import sys
import time

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
from staticgraph import distributed, training
from tests.distributed.jobs import weights

comm = distributed.create_communicator()
out, fault = [*sys.argv[1:], None][:2]
np.random.seed(comm.rank)
data = sg.datasets.TupleDataset(np.random.rand(20, 4).astype("f"), np.arange(20) % 3)
model = L.Classifier(sg.Sequential(L.Linear(8), F.dropout, L.Linear(3)))
optimizer = distributed.create_multi_node_optimizer(sg.optimizers.Adam(0.1), comm).setup(model)
batches = sg.iterators.SerialIterator(distributed.scatter_dataset(data, comm), 3)
updater = training.StandardUpdater(batches, optimizer, static=True)
trainer = training.Trainer(updater, (14, "iteration"), out)
checkpointer = distributed.create_multi_node_checkpointer("job", comm)


def meet_fault(trainer):
    if comm.rank != 1 or updater.iteration != 9:
        return
    if fault == "exception":
        print(f"raising at {time.time()}", flush=True)
        raise ZeroDivisionError("the planned failure")
    if fault == "new layer":
        model.predictor.append(L.Linear(3, 3))
    if fault == "kill":
        while not os.path.exists(f"{out}/job.rank0of2.iter9"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)


trainer.extend(meet_fault)
trainer.extend(checkpointer, trigger=(3, "iteration"))
print(f"resumed from {checkpointer.maybe_load(trainer)}.", flush=True)
trainer.run()
np.save(f"{out}/weights{comm.rank}", weights(model))
