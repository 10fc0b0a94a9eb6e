"""Short ways into the recipes."""

from neutral_train.cli import main
from neutral_train.recipes.classification.image_files import ImageSettings, datasets_of
from neutral_train.recipes.classification.image_folder import list_folder
from neutral_train.recipes.registry import task_of
from neutral_train.recipes.saved_model import open_saved


def command(*words):
    return main(list(map(str, words)))


def predictor_of(source, *overrides, threshold=None):
    saved = open_saved(str(source), overrides, "cpu", threshold)
    return task_of(saved.config).load(saved)


def read_image_folder(root, size=32, by_name=True, **settings):
    settings = ImageSettings(root, size, **settings)
    return datasets_of(list_folder(settings), settings, by_name)
