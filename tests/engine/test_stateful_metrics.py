import numpy as np
import pytest
from sklearn import metrics as reference

import neutral_train as nt
from support import kit_for


def scores_and_labels(kit, count=200):
    generator = np.random.RandomState(0)
    labels = (generator.rand(count) < 0.15).astype(int)
    scores = 1 / (1 + np.exp(-generator.randn(count) - 1.5 * labels + 0.5))
    both = np.stack([1 - scores, scores], axis=1).astype("float32")
    model = kit.module(lambda net, x: x, layer=kit.linear(1, 1))
    return model, nt.data.Loader(nt.data.ArrayDataset(both, labels), 7), scores, labels


@pytest.mark.needs("torch")
def test_torchmetrics_see_the_whole_set_and_nothing_earlier(kit):
    import torchmetrics as tm

    model, loader, scores, labels = scores_and_labels(kit)
    two = {"task": "multiclass", "num_classes": 2}
    metrics = {
        "auc": tm.AUROC(**two),
        "all": tm.MetricCollection({"recall": tm.Recall(**two, average=None)}),
        "matrix": tm.ConfusionMatrix(**two),
        "plain": "accuracy",
    }
    expected = {"auc": reference.roc_auc_score(labels, scores)}
    expected["plain"] = reference.accuracy_score(labels, scores > 0.5)
    for (row, column), count in np.ndenumerate(reference.confusion_matrix(labels, scores > 0.5)):
        expected[f"matrix/{row}/{column}"] = count
    for n, recall in enumerate(reference.recall_score(labels, scores > 0.5, average=None)):
        expected[f"recall/{n}"] = recall
    for _ in range(2):
        assert nt.evaluate(model, loader, metrics) == pytest.approx(expected, rel=1e-5)
    assert list(nt.evaluate(model, loader, metrics["all"])) == ["recall/0", "recall/1"]


@pytest.mark.needs("mxnet")
def test_mxnets_metrics_see_the_whole_set(kit):
    kit_for("mxnet")
    from mxnet import metric

    model, loader, scores, labels = scores_and_labels(kit)
    both = metric.CompositeEvalMetric([metric.Accuracy(), metric.MCC(average="micro")])
    expected = {
        "f1": reference.f1_score(labels, scores > 0.5),
        "accuracy": reference.accuracy_score(labels, scores > 0.5),
        "mcc": reference.matthews_corrcoef(labels, scores > 0.5),
    }
    assert nt.evaluate(model, loader, [metric.F1(average="micro"), both]) == pytest.approx(expected)


@pytest.mark.needs("mxnet")
def test_mxnets_own_average_over_batches_is_not_taken_for_the_sets(kit):
    kit_for("mxnet")
    from mxnet import metric

    model, loader, scores, labels = scores_and_labels(kit)
    f1, mcc = metric.F1(), metric.MCC()
    expected = [f(labels, scores > 0.5) for f in (reference.f1_score, reference.matthews_corrcoef)]
    assert list(nt.evaluate(model, loader, [f1, mcc]).values()) == pytest.approx(expected)
    assert f1.average == "macro"
    values, targets = kit.data(11)[1], kit.data(11, seed=1)[1]
    loader = nt.data.Loader(nt.data.ArrayDataset(values, targets), 5)
    errors = values - targets
    expected = {"mae": np.abs(errors).mean(), "rmse": np.sqrt((errors**2).mean())}
    expected["pearsonr"] = np.corrcoef(values.ravel(), targets.ravel())[0, 1]
    found = nt.evaluate(model, loader, [metric.MAE(), metric.RMSE(), metric.PearsonCorrelation()])
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.needs("mxnet")
def test_gluoncvs_detection_and_segmentation_metrics():
    kit = kit_for("mxnet")
    from gluoncv.utils import metrics

    model = kit.module(lambda net, x: x, layer=kit.linear(1, 1))
    box, far = [0, 0, 10, 10], [50, 50, 60, 60]
    batches = [  # Ranked over both images: a miss, then two hits.
        ((np.zeros((1, 1, 1)), np.full((1, 1, 1), score), np.array([[found]], "f")), truth)
        for score, found, truth in (
            (0.9, far, np.array([[[-1.0] * 5]])),
            (0.8, box, np.array([[[*box, 0.0]]])),
            (0.7, box, np.array([[[*box, 0.0]]])),
        )
    ]
    found = nt.evaluate(model, batches, metrics.VOCMApMetric(class_names=["cat"]))
    assert found == pytest.approx({"cat": 2 / 3, "mAP": 2 / 3})
    maps = [(np.eye(2)[None, :, None], np.array([[[0.0, 0.0]]]))]
    found = nt.evaluate(model, maps, metrics.SegmentationMetric(2))
    assert found == pytest.approx({"pixAcc": 0.5, "mIoU": 0.25})


@pytest.mark.parametrize("outputs", [1, 3])
def test_outputs_that_are_nan_are_not_accurate(kit, outputs):
    model = kit.module(lambda net, x: x, layer=kit.linear(1, 1))
    batch = np.full((4, outputs), np.nan), np.zeros(4, int)
    assert nt.evaluate(model, [batch], "accuracy") == {"accuracy": 0}
