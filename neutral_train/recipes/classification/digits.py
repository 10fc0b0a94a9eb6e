"""The 1,797 handwritten digits that ship with scikit-learn."""

import numpy as np

from neutral_train.data import ArrayDataset
from neutral_train.recipes.classification.labelled_data import LabelledData, split_each_class
from neutral_train.utils.checks import check_number
from neutral_train.utils.imports import require


def read_digits(holdout: float = 0.2) -> LabelledData:
    holdout = check_number("holdout", holdout, below=1)
    digits = require("sklearn.datasets", "recipes", "The digits data").load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    train, val = (ArrayDataset(images[i], labels[i]) for i in split_each_class(labels, holdout))
    return LabelledData(train, val, 10)
