import numpy as np
import pytest

import neutral_train as nt


def dense_hessian(weights, inputs, targets, activation):
    """From second differences of a NumPy loss."""
    ends = np.cumsum([values.size for values in weights.values()])

    def loss(flat):
        parts = zip(weights.items(), np.split(flat, ends[:-1]), strict=True)
        w = {name: part.reshape(values.shape) for (name, values), part in parts}
        hidden = activation(inputs @ w["0.weight"].T + w["0.bias"])
        return np.mean((hidden @ w["2.weight"].T + w["2.bias"] - targets) ** 2)

    at = np.concatenate([values.ravel() for values in weights.values()]).astype("float64")
    steps = np.eye(len(at)) * 1e-4
    rows = [
        [loss(at + a + b) - loss(at + a - b) - loss(at - a + b) + loss(at - a - b) for b in steps]
        for a in steps
    ]
    return np.array(rows) / 4e-8


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_eigenvalues_and_trace_equal_a_dense_hessians(kit, activation):
    model = kit.compiled(
        kit.sequential(kit.linear(4, 8), getattr(kit, activation)(), kit.linear(8, 2, seed=2))
    )
    inputs, targets = kit.data()
    function = np.tanh if activation == "tanh" else lambda x: np.maximum(x, 0)
    dense = dense_hessian(kit.weights(model), inputs, targets, function)
    found = nt.debug.hessian(model, (kit.array(inputs), targets), "mse", top=3)
    np.testing.assert_allclose(found.eigenvalues, np.linalg.eigvalsh(dense)[::-1][:3], rtol=1e-4)
    assert found.trace == pytest.approx(np.trace(dense), rel=1e-4) and found.trace_error == 0


def test_a_repeated_eigenvalue_and_a_sampled_trace(kit):
    inputs = np.random.RandomState(0).randn(300, 200)
    model = kit.linear(200, 2, bias=False)
    found = nt.debug.hessian(model, (inputs, np.zeros((300, 2))), "mse", top=4, trace_samples=30)
    each = np.linalg.eigvalsh(inputs.T @ inputs / 300)[::-1]  # Once for each output.
    np.testing.assert_allclose(found.eigenvalues, each[[0, 0, 1, 1]], rtol=1e-4)
    assert abs(found.trace - 2 * each.sum()) < 4 * found.trace_error < 0.1 * found.trace


@pytest.mark.needs("torch", "mxnet")
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_finite_differences_agree_with_second_derivatives_on_a_convnet(mode):
    from support import kit_for

    batch = np.random.RandomState(0).randn(6, 2, 6, 6), np.arange(6) % 3
    found = []
    for kit in map(kit_for, ("torch", "mxnet")):
        layers = [kit.conv(2, 3), kit.relu(), kit.flatten(), kit.linear(48, 5), kit.batch_norm(5)]
        model = kit.sequential(*layers, kit.linear(5, 3))
        found.append(nt.debug.hessian(model, batch, "cross_entropy", 2, mode=mode, trace_samples=4))
    np.testing.assert_allclose(found[1].eigenvalues, found[0].eigenvalues, rtol=1e-4)


def test_frozen_weights_are_left_out(kit):
    model = kit.mlp()
    nt.freeze_module(model)
    with pytest.raises(nt.errors.UsageError, match="no trainable weights"):
        nt.debug.hessian(model, kit.batches()[0], "mse")
