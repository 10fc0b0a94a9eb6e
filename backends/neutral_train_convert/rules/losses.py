"""Losses that are ordinary operators."""

import math

from neutral_train_convert.helpers import sequences
from neutral_train_convert.operator import Operator, Result, rule
from neutral_train_convert.rules.common import tidy


@rule("CTCLoss", "ctc_loss", "_contrib_CTCLoss", "_contrib_ctc_loss")
def ctc(op: Operator) -> Result:
    logits, labels, *lengths = op.inputs
    flags = {"lengths": "use_data_lengths", "label_lengths": "use_label_lengths"}
    names = [name for name, flag in flags.items() if op.flag(flag)]
    options = "".join(f", {name}={value}" for name, value in zip(names, lengths, strict=True))
    if op.choice("blank_label", ("first", "last"), "first") == "last":
        options += ", blank_is_last=True"
    return op.result(f"{op.helper(sequences.ctc_loss)}({logits}, {labels}{options})", 1)


@rule("smooth_l1")
def smooth_l1(op: Operator) -> Result:
    op.ignore("is_int")
    beta = tidy(1 / op.number("scalar", 1) ** 2)
    return f'F.smooth_l1_loss({op.x}, torch.zeros_like({op.x}), reduction="none", beta={beta})'


@rule("softmax_cross_entropy")
def cross_entropy(op: Operator) -> Result:
    """MXNet counts no probability as less than 1e-8, but does not cut its gradient off there."""
    logits, labels = op.inputs
    each = op.result(f'F.cross_entropy({logits}, {labels}.long(), reduction="none")', 1)
    excess = f"F.relu({each}.detach() - {-math.log(1e-8):.9f})"
    return op.result(f"({each} - {excess}).sum(0, keepdim=True)", 1)
