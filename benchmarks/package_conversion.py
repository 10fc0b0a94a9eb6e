"""Converts small networks of GluonNLP 0.10 and GluonTS 0.14, and checks them against MXNet.

    pip install --no-deps --target packages gluonnlp==0.10.0 gluonts==0.14.4 toolz
    PYTHONPATH=packages python benchmarks/package_conversion.py

GluonTS needs pandas, pydantic and tqdm too. The exit status is 1 if an outcome is not as expected.
"""

import argparse
import os
import re
import sys
import warnings
from functools import partial
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np

import neutral_train_mxnet  # noqa: F401

# isort: split
import mxnet as mx

BATCH, STEPS, WORDS, UNITS = 3, 7, 30, 8


def tokens(count=WORDS):
    return np.random.randint(0, count, (BATCH, STEPS))


def lengths():
    return np.array([STEPS, 2, 4])


def bert_classifier():
    from gluonnlp.model import BERTClassifier, BERTEncoder, BERTModel

    encoder = BERTEncoder(
        num_layers=2, units=UNITS, hidden_size=16, max_length=20, num_heads=2, dropout=0.1
    )
    bert = BERTModel(
        encoder, WORDS, 2, units=UNITS, embed_size=UNITS, use_decoder=False, use_classifier=False
    )
    return BERTClassifier(bert, num_classes=3, dropout=0.1), [tokens(), tokens(2), lengths()]


class WithLengths(mx.gluon.HybridBlock):
    """The encoder's second argument is for states, of which it has none."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def hybrid_forward(self, F, x, valid_length):
        return self.encoder(x, None, valid_length)[0]


def transformer_encoder():
    from gluonnlp.model import TransformerEncoder

    encoder = TransformerEncoder(
        num_layers=2, units=UNITS, hidden_size=16, max_length=20, num_heads=2, dropout=0.1
    )
    return WithLengths(encoder), [np.random.randn(BATCH, STEPS, UNITS), lengths()]


def awd_lstm():
    from gluonnlp.model.train import AWDRNN

    return AWDRNN("lstm", WORDS, UNITS, UNITS, num_layers=2, weight_drop=0.5), [tokens().T]


def estimator(name):
    from gluonts import mx as models
    from gluonts.time_feature import day_of_week

    dated = {"freq": "D", "context_length": 4, "lags_seq": [1, 2], "time_features": [day_of_week]}
    kind, settings = {
        "DeepAR": (models.DeepAREstimator, {**dated, "num_cells": UNITS}),
        "feed-forward": (models.SimpleFeedForwardEstimator, {"num_hidden_dimensions": [UNITS]}),
        "transformer": (models.TransformerEstimator, {**dated, "model_dim": 8, "num_heads": 2}),
        "WaveNet": (
            models.WaveNetEstimator,
            {"freq": "D", "num_bins": 16, "n_residue": 4, "n_skip": 4, "dilation_depth": 2},
        ),
    }[name]
    return kind(prediction_length=3, batch_size=BATCH, num_parallel_samples=2, **settings)


def forecaster(name, predicts):
    """The network, and a batch that GluonTS's own pipeline made for it."""
    from gluonts.dataset.common import ListDataset
    from gluonts.mx.util import get_hybrid_forward_input_names

    model = estimator(name)
    series = [{"start": "2020-01-01", "target": np.random.gamma(4, size=40)} for _ in range(BATCH)]
    transformation = model.create_transformation()
    data = transformation.apply(ListDataset(series, freq="D"))
    batch = next(iter(model.create_training_data_loader(data)))
    net = model.create_training_network()
    if predicts:
        net.initialize(mx.init.Xavier())
        net(*(batch[key] for key in get_hybrid_forward_input_names(type(net))))
        net = model.create_predictor(transformation, net).prediction_net
    return net, [batch[key].asnumpy() for key in get_hybrid_forward_input_names(type(net))]


MODELS = {
    "BERT classifier": bert_classifier,
    "transformer encoder": transformer_encoder,
    "AWD-LSTM": awd_lstm,
    **{
        f"{name}, {'prediction' if predicts else 'training'}": partial(forecaster, name, predicts)
        for predicts in (False, True)
        for name in ("DeepAR", "feed-forward", "transformer", "WaveNet")
    },
}
# Its weight dropout happens in `Parameter.data`, where no trace sees it.
REFUSED = ("AWD-LSTM",)


def outcome(name, folder):
    """Return whether the model was verified, and what the converter said."""
    from neutral_train.errors import ConversionError
    from neutral_train_convert.conversion import convert_and_verify
    from neutral_train_convert.folder import write_folder
    from neutral_train_convert.mxnet_graphs.tracing import export

    np.random.seed(0)
    mx.random.seed(0)
    net, inputs = MODELS[name]()
    net.initialize(mx.init.Xavier())
    inputs = [x.astype(np.float32) for x in inputs]
    try:
        conversion = convert_and_verify(export(net, "It", [x.shape for x in inputs])[0], inputs)
    except ConversionError as error:
        return False, " ".join(str(error).split())
    if folder:
        write_folder(conversion, folder / re.sub(r"\W+", "_", name))
    return conversion.verification is not None, " ".join([conversion.verdict, *conversion.notes])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="only the names that match this")
    parser.add_argument("-o", "--output", type=Path, help="a folder to keep the conversions in")
    args, surprises = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    print("| Network | Outcome |\n|---|---|")
    for name in (name for name in MODELS if re.search(args.pattern, name)):
        is_verified, said = outcome(name, args.output)
        surprises += is_verified == (name in REFUSED)
        print(f"| {name} | {said} |", flush=True)
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main())
