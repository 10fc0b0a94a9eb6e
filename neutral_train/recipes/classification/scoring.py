"""A classifier's accuracy, in all and by class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import neutral_train as nt
from neutral_train.backend.values import to_numpy
from neutral_train.recipes import Scores
from neutral_train.recipes.classification.confusion import by_class, draw_confusion
from neutral_train.recipes.images import CONFUSION_MATRIX
from neutral_train.utils.text import printable, table

ACCURACY, LOSS = "val_accuracy", "val_loss"
HELD_OUT = "Held-out accuracy"
_MOST_ROWS = 30

Confusions = Counter[tuple[int, int]]  # By the true class and the predicted one.


def score(
    model: Any, loader: Any, classes: Sequence[str], more: Mapping[str, Any], title: str = HELD_OUT
) -> tuple[Scores, Confusions]:
    """`more` holds other metrics. Every rank calls this."""
    own: Confusions = Counter()

    def count(output: Any, labels: Any) -> dict[str, float]:
        # The user's own model and data may have other forms, which have no such table.
        if getattr(output, "shape", None) == (len(labels), len(classes)):
            truths = to_numpy(labels).ravel().astype(int)
            if len(truths) == len(labels):
                pairs = zip(truths.tolist(), to_numpy(output).argmax(axis=1).tolist(), strict=True)
                own.update(pair for pair in pairs if pair[0] >= 0)
        return {}

    values = nt.evaluate(model, loader, {**more, ACCURACY: "accuracy", "by class": count})
    confusions: Confusions = sum(nt.all_gather(own), Counter())
    text = f"{title}: {values[ACCURACY]:.2%}"
    if not confusions:
        return Scores(values, text), confusions
    rows = by_class(confusions)
    shown = sorted(sorted(rows, key=lambda n: rows[n][0] / rows[n][1])[:_MOST_ROWS])
    cells = [(classes[n], rows[n][1], f"{rows[n][0] / rows[n][1]:.1%}") for n in shown]
    heading = "class" if len(shown) == len(rows) else f"the worst {len(shown)} of {len(rows)}"
    text = f"{table([(heading, 'images', 'accuracy'), *cells], right=(1, 2))}\n{text}"
    names = {
        n: printable(classes[n]) for n in sorted({*shown, *_most_predicted(confusions, shown)})
    }
    return Scores(values, text, {CONFUSION_MATRIX: draw_confusion(confusions, names)}), confusions


def _most_predicted(confusions: Confusions, shown: Sequence[int]) -> list[int]:
    """Other classes that those shown are taken for."""
    pairs = (pair for pair, _ in confusions.most_common() if pair[0] in shown)
    return list(dict.fromkeys(guess for _, guess in pairs if guess not in shown))[: _MOST_ROWS // 3]
