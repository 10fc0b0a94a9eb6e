import neutral_train as nt
from neutral_train.config.yaml_file import read_document
from neutral_train.recipes.config import Config
from neutral_train.recipes.run import Run
from support import ROOT


def train_centernet(kit):
    settings = ["model.backbone=null", "data.size=[32,64]", "data.count=12", "data.batch_size=2"]
    settings += ["trainer.max_iters=2", "trainer.eval_period=0", f"backend={kit.name}"]
    config = Config(read_document(ROOT / "examples/centernet.yaml"), settings)
    trainer = (run := Run(config)).trainer
    trainer.train()
    validate = run.training.validate
    shared = validate.detector.detect_all(validate.images, 1)
    with nt.distributed.alone():
        alone = validate.detector.detect_all(validate.images, 1)
    scores = [[found.scores.tolist() for found in each] for each in (shared, alone)]
    return kit.weights(trainer.model)["heads.0.2.weight"].tolist(), *scores


def test_centernet_trains_on_two_ranks_which_share_the_scoring(ranks):
    (weights, shared, alone), other = ranks.run(train_centernet)
    assert (weights, shared, alone) == other
    assert len(shared) == 3 and shared == alone
