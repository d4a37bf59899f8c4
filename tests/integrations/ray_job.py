"""Run only through sealed_ray.py. One bad batch on rank 1 is skipped, and the next raises."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import ray
from ray.train import RunConfig, ScalingConfig, get_context
from ray.train.torch import TorchTrainer, prepare_model

import anomaly
from anomaly.callbacks import Callback
from anomaly.integrations.ray import Relay

folder = Path(sys.argv[1])


class Recorder(Callback):
    def __init__(self, **options):
        super().__init__(**options)
        self.seen = []

    def on_report(self, report):
        self.seen.append([os.getpid(), report.rank, report.step, report.origin.op])


def train():
    from guard.networks import Loop, Net, batch, is_finite

    rank = get_context().get_world_rank()
    loop = Loop(prepare_model(Net()), on_anomaly="skip", callbacks=[relay])
    answers = [loop.step(batch(s, "backward" if (rank, s) == (1, 1) else None)) for s in range(3)]
    assert answers == [True, False, True]
    assert is_finite(loop.model)
    loop.guard = anomaly.Guard(loop.model, loop.optimizer, callbacks=[relay])
    loop.step(batch(0, "forward" if rank == 1 else None))


recorders = {
    "all": Recorder(preprocessors=[lambda report: replace(report, step=report.step + 100)]),
    "rank 0": Recorder(ranks=0),
    "rank 1": Recorder(ranks=1),
}
ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8)
try:
    with Relay(recorders.values(), logdir=folder) as relay:
        storage = RunConfig(storage_path=str(folder / "ray"))
        TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=storage).fit()
except anomaly.AnomalyError as error:
    result = {name: recorder.seen for name, recorder in recorders.items()}
    result |= {"driver": os.getpid(), "raised": error.report.to_dict(), "text": str(error)}
    (folder / "result.json").write_text(json.dumps(result))
ray.shutdown()
