"""Image classification from a config."""

import os
from collections.abc import Callable
from typing import Any

from neutral_train.backend.loss_shapes import LOSS_NAMES
from neutral_train.backend.registry import backend_of_model, frameworks, get_backend
from neutral_train.data import Loader
from neutral_train.distributed import get_world_size
from neutral_train.engine.evaluation import evaluate
from neutral_train.misc import set_random_seed
from neutral_train.recipes.classification.digits import read_digits
from neutral_train.recipes.classification.idx import read_idx_folder
from neutral_train.recipes.classification.image_folder import read_image_folder
from neutral_train.recipes.classification.labelled_data import LabelledData, from_user
from neutral_train.recipes.config import Config
from neutral_train.recipes.holdout import SplitByName, splits_by_name
from neutral_train.recipes.parts import (
    TaskDefaults,
    build_trainer,
    choose_backend,
    pop_name,
    resolve_work_dir,
    where,
)
from neutral_train.recipes.user_code import absolute_path, import_callable, is_import_path
from neutral_train.trainer import Trainer
from neutral_train.utils.checks import BadArgument, check_choice, check_int, check_number

ACCURACY = "val_accuracy"
_READERS: dict[str, Callable[..., LabelledData]] = {
    "digits": read_digits,
    "idx": read_idx_folder,
    "folder": read_image_folder,
}


def build(config: Config, default_name: str) -> Trainer:
    """Return a Trainer that is ready to train. Its folder defaults to `default_name`-backend."""
    with config.blaming():
        seed = check_int("seed", config.get("seed", 0))
        backend = config.get("backend")
        if backend is not None:
            get_backend(check_choice("backend", backend, frameworks()))
        config.resolved.update(task="classification", backend=backend, work_dir=None, seed=seed)
        loss = _build_loss(config)
    set_random_seed(seed)
    data = _read_data(config, by_name=True)
    model = _build_model(config, data, backend)
    backend = config.resolved["backend"] = backend_of_model(model).name
    resolve_work_dir(config, default_name)  # Its default depends on the model, hence on the data.
    by_name = splits_by_name(config)
    if not by_name and config.resolved["data"]["name"] == "folder":
        data = _read_data(config, by_name=False)
    train_loader, val_loader = _build_loaders(config, data, seed)

    def validate() -> dict[str, float]:
        return evaluate(model, val_loader or (), {"val_loss": loss, ACCURACY: "accuracy"})

    validation = None if val_loader is None else validate
    trainer = build_trainer(config, model, train_loader, loss, validation, TaskDefaults("val_loss"))
    if by_name:
        trainer.register_hook(SplitByName())
    print(f"{where(trainer, backend)}: {data.describe()}")
    return trainer


def outcome(trainer: Trainer) -> str | None:
    accuracy = trainer.metric_storage.get(ACCURACY)
    return f"Held-out accuracy: {accuracy.latest:.2%}" if accuracy else None


def _build_loss(config: Config) -> Any:
    name = config.resolved["loss"] = config.get("loss", "cross_entropy")
    if not is_import_path(name):
        return check_choice("loss", name, LOSS_NAMES)
    loss = import_callable(name, config.folder, "loss")
    config.resolved["loss"] = absolute_path(name, config.folder)
    return loss() if isinstance(loss, type) else loss


def _read_data(config: Config, by_name: bool) -> LabelledData:
    settings = config.section("data")
    with config.blaming("data"):
        batch_size = check_int("batch_size", settings.pop("batch_size", 64), 1)
        workers = check_int("workers", settings.pop("workers", 0))
        if is_users := is_import_path(settings.get("name")):
            reader = import_callable(name := settings.pop("name"), config.folder)
            name = absolute_path(name, config.folder)
        else:
            reader = _READERS[name := pop_name(settings, "digits", _READERS)]
            if "root" in settings:
                settings["root"] = os.path.abspath(os.path.expanduser(str(settings["root"])))
    config.resolved["data"] = {"name": name, "batch_size": batch_size, "workers": workers}
    known = ("name", "batch_size", "workers")
    fixed = {"by_name": by_name} if name == "folder" else {}
    data = config.build(
        "data", reader, settings, also_known=known, fixed=fixed, saves_defaults=not is_users
    )
    return data if isinstance(data, LabelledData) else from_user(data, name)


def _build_loaders(config: Config, data: LabelledData, seed: int) -> tuple[Loader, Loader | None]:
    batch_size, workers = (config.resolved["data"][key] for key in ("batch_size", "workers"))
    # BatchNorm cannot train on a last batch of one small image.
    num_full, left_over = divmod(len(data.train), batch_size * get_world_size())
    lone_sample = (left_over % 2 if batch_size == 2 else left_over) == 1 and num_full > 0
    train = Loader(data.train, batch_size, True, seed=seed, workers=workers, drop_last=lone_sample)
    val = None if data.val is None else Loader(data.val, batch_size, workers=workers)
    return train, val


def _build_model(config: Config, data: LabelledData, backend: str | None) -> Any:
    settings = config.section("model")
    name = settings.get("name")
    with config.blaming("model"):
        if isinstance(name, dict):  # One import path for each backend.
            config.check_keys(("model", "name"), name, frameworks())
            backend = choose_backend(backend, list(name))
            if backend not in name:
                raise BadArgument(f"model.name has no entry for the {backend} backend.", "name")
            factory = import_callable(str(name[backend]), config.folder)
            saved: Any = {
                key: absolute_path(str(path), config.folder) for key, path in name.items()
            }
        elif is_import_path(name):
            factory = import_callable(str(name), config.folder)
            saved = absolute_path(str(name), config.folder)
        else:
            backend = choose_backend(backend, list(frameworks()))
            models = _builtin_models(backend, data)
            factory = models[saved := pop_name(settings, "cnn", models)]
    settings.pop("name", None)
    config.resolved["model"] = {"name": saved}
    offered = {
        "num_classes": data.num_classes,
        "input_shape": data.input_shape,
        "in_channels": data.input_shape[0],
        "backend": choose_backend(backend, list(frameworks())),
    }
    is_users = isinstance(name, dict) or is_import_path(name)
    model = config.build("model", factory, settings, offered, saves_defaults=not is_users)
    actual = backend_of_model(model).name
    if backend not in (None, actual):
        raise config.error(
            ("model", "name"),
            f"this model is for the {actual} backend, not {backend}. Give one for each: "
            f"`name: {{{actual}: ..., {backend}: ...}}`.",
        )
    return model


def _builtin_models(backend: str, data: LabelledData) -> dict[str, Callable[..., Any]]:
    """The settings and their defaults are written here, once for all backends."""

    def make(name: str, hidden: int, dropout: float, **more: int) -> Any:
        factory = get_backend(backend).builtin_model(name)
        if factory is None:
            raise BadArgument(f"the {backend} backend has no built-in {name}.", "name")
        hidden, dropout = check_int("hidden", hidden, 1), check_number("dropout", dropout, below=1)
        return factory(data.input_shape, data.num_classes, hidden=hidden, dropout=dropout, **more)

    def cnn(width: int = 16, hidden: int = 128, dropout: float = 0.25) -> Any:
        if len(data.input_shape) != 3 or min(data.input_shape[1:]) < 4:
            raise BadArgument(
                "cnn needs images of shape (channels, height, width), at least 4 by 4, but a "
                f"sample has shape {data.input_shape}. Try mlp.",
                "name",
            )
        return make("cnn", hidden, dropout, width=check_int("width", width, 1))

    def mlp(hidden: int = 128, dropout: float = 0.0) -> Any:
        return make("mlp", hidden, dropout)

    return {"cnn": cnn, "mlp": mlp}
