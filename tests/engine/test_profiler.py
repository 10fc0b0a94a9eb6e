import json
from collections import Counter
from pathlib import Path


def test_each_phase_has_a_name_in_the_frameworks_profiler(kit, trainer_for):
    trainer_for(work_dir="before").train()  # Nothing of this run may be kept.
    trainer = trainer_for()
    if kit.name == "torch":
        import torch

        with torch.profiler.profile() as profile:
            trainer.train()
        profile.export_chrome_trace("trace.json")
    else:
        from mxnet import profiler

        profiler.set_config(filename=str(Path("trace.json").resolve()), continuous_dump=False)
        profiler.set_state("run")
        trainer.train()
        profiler.set_state("stop")
        profiler.dump()
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    names = Counter(event["name"] for event in events if event["ph"] in "Xb")
    phases = {name: count for name, count in names.items() if name.startswith("neutral_train")}
    assert phases == {f"neutral_train.{n}": 6 for n in ("data", "forward", "backward", "update")}
