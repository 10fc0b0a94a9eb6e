"""A task of your own: count the dots in a picture, with PyTorch.

pip install examples/counting_task
neutral-train train counting
neutral-train predict work_dir/counting-torch dots.png
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from torch import nn

import neutral_train as nt
from neutral_train.recipes import Predictor, Scores, Task, Training

SIDE = 32


def pixels_of(image):
    grey = image.convert("F").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return np.asarray(grey)[None] / 255


def dots(count=1000, seed=0):
    random, samples = np.random.default_rng(seed), []
    for number in random.integers(0, 6, count):
        image = Image.new("L", (SIDE, SIDE))
        for x, y in random.integers(0, SIDE - 4, (number, 2)).tolist():
            ImageDraw.Draw(image).ellipse((x, y, x + 3, y + 3), 255)
        samples.append((pixels_of(image), np.float32([number])))
    return samples


def network(width=8):
    layers = nn.Conv2d(1, width, 5, 2, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.BatchNorm1d(width), nn.Linear(width, 1))


def score(model):
    held_out = nt.data.Loader(dots(200, seed=1), 100)
    values = nt.evaluate(model, held_out, {"error": lambda y, number: (y - number).abs()})
    return Scores(values, f"The count is off by {values['error']:.2f} on average.")


class DotCounter(Predictor):
    def __init__(self, model):
        self.model = model

    def evaluate(self):
        return score(self.model)

    def predict(self, image):
        return {"count": nt.predict(self.model, pixels_of(image.convert("L"))[None]).item()}

    def export(self, graph):
        batch = graph.Div(graph.resized(graph.images(channels=1), [SIDE, SIDE]), 255.0)
        [counts] = graph.network(self.model, batch, (1, SIDE, SIDE))
        graph.output("count", counts, np.float32, ["batch", 1])


class Counting(Task):
    config_file = Path(__file__).with_name("counting.yaml")

    def prepare(self, config):
        model = config.build("model", network, config.section("model"))
        samples = config.build("data", dots, config.section("data"))
        loader = nt.data.Loader(samples, 20, shuffle=True, drop_last=True)
        about = f"{len(samples)} pictures of dots"
        return Training(model, loader, "mse", about, lambda: score(model), best_metric="error")

    def load(self, saved):
        model = saved.config.build("model", network, saved.config.section("model"))
        saved.load_into(model)
        return DotCounter(model)


task = Counting()
