"""The forward pass of the Module API's loss heads, for those that stand inside a loop.

Any other has become plain operators by now, in `neutral_train_mxnet_entry.loss_heads`.
"""

from neutral_train_convert.operator import Operator, Result, rule

# They shape only the gradient, which the user's loss now decides.
_OF_THE_LOSS = ("grad_scale", "normalization")


@rule("SoftmaxOutput", "Softmax")
def softmax_output(op: Operator) -> Result:
    op.ignore(*_OF_THE_LOSS, "ignore_label", "use_ignore", "out_grad", "smooth_alpha")
    by_channel, by_last_axis = op.flag("multi_output"), op.flag("preserve_shape")
    if by_channel or by_last_axis or op.x.rank == 2:
        return f"F.softmax({op.x}, dim={-1 if by_last_axis and not by_channel else 1})"
    return f"{op.x}.flatten(1).softmax(1).view_as({op.x})"


@rule("LinearRegressionOutput", "MAERegressionOutput", "LogisticRegressionOutput", "SVMOutput")
def prediction(op: Operator) -> Result:
    op.ignore(*_OF_THE_LOSS, "margin", "regularization_coefficient", "use_linear")
    return f"torch.sigmoid({op.x})" if op.kind.startswith("Logistic") else op.x


@rule("MakeLoss", "make_loss")
def make_loss(op: Operator) -> Result:
    op.ignore(*_OF_THE_LOSS, "valid_thresh")
    # With no gradient, it is how a training graph returns what is no loss.
    return op.x if op.number("grad_scale", 1) else f"{op.x}.detach()"
