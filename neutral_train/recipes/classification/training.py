"""Builds a classifier's run from a config."""

from typing import Any

from neutral_train.backend.loss_shapes import LOSS_NAMES
from neutral_train.backend.registry import backend_of_model, get_backend
from neutral_train.data import Loader
from neutral_train.distributed import get_world_size
from neutral_train.recipes import Config, Training
from neutral_train.recipes.augmentation import Augmentation
from neutral_train.recipes.classification.inputs import prepared
from neutral_train.recipes.classification.labelled_data import check_float_input
from neutral_train.recipes.classification.models import build_classifier, is_users_model
from neutral_train.recipes.classification.reading import read_data
from neutral_train.recipes.classification.scoring import ACCURACY, LOSS, score
from neutral_train.recipes.holdout import SplitByName, may_choose_checkpoint, splits_by_name
from neutral_train.recipes.parts import from_data_section
from neutral_train.recipes.user_code import absolute_path, import_callable, is_import_path
from neutral_train.utils.checks import check_choice


def prepare(config: Config) -> Training:
    if config.named_backend:
        get_backend(config.named_backend)  # The user's code may import its framework.
    with config.blaming():
        loss = _build_loss(config)
    data = read_data(config)
    is_users_data = is_import_path(source := config.resolved["data"]["name"])
    if is_users_data and not is_users_model(config):
        check_float_input(data, source)
    model, normalisation = build_classifier(config, data.input_shape, data.num_classes)
    # The default folder depends on the model, hence on the data.
    config.resolved["backend"] = config.named_backend or backend_of_model(model).name
    if not (by_name := splits_by_name(config)) and source == "folder":
        data = read_data(config, by_name=False)
    augmentation = Augmentation()
    if is_users_data:
        if normalisation and data.input_shape[0] != 3:
            raise config.error(("model", "name"), "this model needs your data in three channels.")
        normalisation = None  # The user's function prepares its own inputs.
    else:
        augmentation = from_data_section(config, Augmentation)
    if augmentation != Augmentation() and not data.is_pixels:
        raise config.error(("data",), "only images with values from 0 to 255 can be augmented.")
    batch_size, workers = (config.resolved["data"][key] for key in ("batch_size", "workers"))
    # BatchNorm cannot train on a last batch of one small image.
    num_full, left_over = divmod(len(data.train), batch_size * get_world_size())
    lone_sample = (left_over % 2 if batch_size == 2 else left_over) == 1 and num_full > 0
    train = prepared(data.train, data.classes, normalisation, augmentation)
    seed = config.resolved["seed"]
    training = Training(
        model,
        Loader(train, batch_size, True, seed=seed, workers=workers, drop_last=lone_sample),
        loss,
        data.describe(),
        best_metric=ACCURACY if may_choose_checkpoint(data.split) else None,
        plateau_metric=LOSS,
        higher_is_better=(ACCURACY,),
        record={
            "classes": data.classes,
            "input_shape": list(data.input_shape),
            "is_pixels": bool(data.is_pixels),
        },
        trained_on=data.trained_on,
        held_out=data.held_out,
        hooks=[SplitByName()] if by_name else [],
    )
    if data.val is not None:
        val = Loader(prepared(data.val, data.classes, normalisation), batch_size, workers=workers)
        training.validate = lambda: score(model, val, data.classes, {LOSS: loss})[0]
    return training


def _build_loss(config: Config) -> Any:
    name = config.resolved["loss"] = config.get("loss", "cross_entropy")
    if not is_import_path(name):
        return check_choice("loss", name, LOSS_NAMES)
    loss = import_callable(name, config.folder, "loss")
    config.resolved["loss"] = absolute_path(name, config.folder)
    return loss() if isinstance(loss, type) else loss
