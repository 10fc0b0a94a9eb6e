"""Gluon's image transforms, on one image or a batch."""

from neutral_train_convert.operator import Operator, Result, rule


@rule("_image_to_tensor")
def to_tensor(op: Operator) -> Result:
    return op.result(f"{op.x}.movedim(-1, -3).float() / 255", is_integer=False)


@rule("_image_normalize")
def normalize(op: Operator) -> Result:
    def by_channel(values: tuple[float, ...]) -> object:
        if len(set(values)) == 1:
            return values[0]
        return op.result(f"{op.x}.new_tensor({list(values)}).view(-1, 1, 1)", 3)

    mean, deviation = op.numbers("mean", (0.0,)), op.numbers("std", (1.0,))
    return f"({op.x} - {by_channel(mean)}) / {by_channel(deviation)}"


@rule("_image_crop")
def crop(op: Operator) -> Result:
    top, left, height, width = map(op.integer, ("y", "x", "height", "width"))
    return f"{op.x}.narrow(-3, {top}, {height}).narrow(-2, {left}, {width})"
