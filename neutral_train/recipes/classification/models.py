"""Reads a config's `model` section."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from neutral_train.backend.registry import backend_of_model, frameworks, get_backend
from neutral_train.recipes.classification.backbones import load_backbone
from neutral_train.recipes.classification.inputs import Normalisation
from neutral_train.recipes.config import Config
from neutral_train.recipes.images import AUTO, IMAGENET_MEAN, IMAGENET_STD
from neutral_train.recipes.parts import absolute, pop_name
from neutral_train.recipes.user_code import absolute_path, import_callable, is_import_path
from neutral_train.utils.checks import BadArgument, check_int, check_number

_DEPTHS = (18, 34, 50, 101, 152)
_ON_THE_HUB = "hf:timm/{}.a1_in1k"
_Channels = Sequence[float]


class Classifier(NamedTuple):
    model: Any
    normalisation: Normalisation | None = None

    def input_shape(self, sample_shape: Sequence[int]) -> tuple[int, ...]:
        return (3, *sample_shape[1:]) if self.normalisation else tuple(sample_shape)


def build_classifier(config: Config, shape: tuple[int, ...], num_classes: int) -> Classifier:
    """`shape` is that of a sample."""
    settings = config.section("model")
    if is_users_model(config):
        if settings.get("backbone") == AUTO:  # Left over from the shipped config.
            del settings["backbone"]
        return Classifier(_users_model(config, settings, shape, num_classes))
    factories = _Builtins(config, shape, num_classes).by_name()
    with config.blaming("model"):
        name = pop_name(settings, "cnn", factories)
        backbone = _backbone_of(name, settings.pop("backbone", None))
    config.resolved["model"] = {"name": name} | ({"backbone": backbone} if backbone else {})
    for key in settings.keys() & {"file", "params"}:
        settings[key] = absolute(settings[key])
    built = config.build("model", factories[name], settings, also_known=("name", "backbone"))
    if backbone:
        with config.blaming("model"):
            print(load_backbone(built.model, backbone, built.input_shape(shape)))
    return built


def is_users_model(config: Config) -> bool:
    name = config.section("model").get("name")
    return isinstance(name, dict) or is_import_path(name)


def _backbone_of(name: str, given: Any) -> str | None:
    if given != AUTO:
        return None if given is None else absolute(given)
    if name == "gluoncv":
        raise BadArgument(
            "give the zoo model's weights as model.backbone=FILE.params, or write "
            "model.backbone=null to start from random ones.",
            "backbone",
        )
    return _ON_THE_HUB.format(name) if name.startswith("resnet") else None


def _users_model(
    config: Config, settings: dict[str, Any], shape: tuple[int, ...], num_classes: int
) -> Any:
    name, backend = settings.pop("name"), config.named_backend
    with config.blaming("model"):
        if isinstance(name, dict):  # One import path for each backend.
            config.check_keys(("model", "name"), name, frameworks())
            if (backend := config.backend(name)) not in name:
                raise BadArgument(f"model.name has no entry for the {backend} backend.", "name")
            factory = import_callable(str(name[backend]), config.folder)
            saved: Any = {
                key: absolute_path(str(each), config.folder) for key, each in name.items()
            }
        else:
            factory, saved = (
                import_callable(name, config.folder),
                absolute_path(name, config.folder),
            )
    config.resolved["model"] = {"name": saved}
    offered = {
        "num_classes": num_classes,
        "input_shape": shape,
        "in_channels": shape[0],
        "backend": backend or config.backend(),
    }
    model = config.build("model", factory, settings, offered, saves_defaults=False)
    if backend not in (None, actual := backend_of_model(model).name):
        raise config.error(
            ("model", "name"),
            f"this model is for the {actual} backend, not {backend}. Give one for each: "
            f"`name: {{{actual}: ..., {backend}: ...}}`.",
        )
    return model


class _Builtins:
    """The settings and their defaults are written here, once for all backends."""

    def __init__(self, config: Config, shape: tuple[int, ...], num_classes: int) -> None:
        self._config, self._shape, self._num_classes = config, shape, num_classes

    def by_name(self) -> dict[str, Callable[..., Classifier]]:
        resnets = {f"resnet{depth}": partial(self._resnet, depth) for depth in _DEPTHS}
        others = {"gluoncv": self._gluoncv, "symbol": self._symbol}
        return {"cnn": self._cnn, "mlp": self._mlp, **resnets, **others}  # type: ignore[dict-item]

    def _make(self, name: str, backend: str | None = None, **settings: Any) -> Any:
        backend = backend or self._config.backend()
        if (factory := get_backend(backend).builtin_model(name)) is None:
            raise BadArgument(f"the {backend} backend has no built-in {name}.", "name")
        return factory(self._shape, self._num_classes, **settings)

    def _head(self, hidden: int, dropout: float) -> dict[str, Any]:
        hidden, dropout = check_int("hidden", hidden, 1), check_number("dropout", dropout, below=1)
        return {"hidden": hidden, "dropout": dropout}

    def _cnn(self, width: int = 16, hidden: int = 128, dropout: float = 0.25) -> Classifier:
        if len(self._shape) != 3 or min(self._shape[1:]) < 4:
            raise BadArgument(
                "cnn needs images of shape (channels, height, width), at least 4 by 4, but a "
                f"sample has shape {self._shape}. Try mlp.",
                "name",
            )
        width = check_int("width", width, 1)
        return Classifier(self._make("cnn", width=width, **self._head(hidden, dropout)))

    def _mlp(self, hidden: int = 128, dropout: float = 0.0) -> Classifier:
        return Classifier(self._make("mlp", **self._head(hidden, dropout)))

    def _resnet(
        self, depth: int, mean: _Channels = IMAGENET_MEAN, std: _Channels = IMAGENET_STD
    ) -> Classifier:
        return self._for_photos("resnet", None, mean, std, depth=depth)

    def _gluoncv(
        self, zoo: str, mean: _Channels = IMAGENET_MEAN, std: _Channels = IMAGENET_STD
    ) -> Classifier:
        return self._for_photos("gluoncv", "mxnet", mean, std, zoo=str(zoo))

    def _symbol(
        self, file: str, output: str, mean: _Channels, std: _Channels, params: str | None = None
    ) -> Classifier:
        """Old models differ in what they expect, so `mean` and `std` have no default."""
        return self._for_photos(
            "symbol", "mxnet", mean, std, file=file, params=params, output=output
        )

    def _for_photos(
        self, name: str, backend: str | None, mean: _Channels, std: _Channels, **settings: Any
    ) -> Classifier:
        if len(self._shape) != 3 or self._shape[0] not in (1, 3):
            raise BadArgument(
                f"this model needs grey or RGB images, but a sample has shape {self._shape}.",
                "name",
            )
        normalisation = Normalisation(mean, std)
        return Classifier(self._make(name, backend, **settings), normalisation)
