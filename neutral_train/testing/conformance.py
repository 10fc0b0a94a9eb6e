"""The checks that every backend must pass."""

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from neutral_train import optim, schedules
from neutral_train.backend.registry import backend_of_model, wrap_model
from neutral_train.backend.values import to_numpy
from neutral_train.engine.evaluation import evaluate
from neutral_train.errors import NonFiniteError
from neutral_train.testing import reference
from neutral_train.testing.reference import Values
from neutral_train.trainer import Trainer
from neutral_train.weights import freeze_module, unfreeze_module

SPECS: Sequence[optim.SGD | optim.Adam | optim.RMSprop] = (
    optim.SGD(0.1, weight_decay=1e-3),
    optim.SGD(0.1, momentum=0.9, weight_decay=1e-3),
    optim.SGD(0.1, momentum=0.9, weight_decay=1e-3, nesterov=True),
    optim.Adam(0.01, weight_decay=1e-3),
    optim.AdamW(0.01, weight_decay=0.05),
    optim.RMSprop(0.003, weight_decay=1e-3),
    optim.RMSprop(0.001, weight_decay=1e-3, momentum=0.9, centered=True),
)


class BackendConformance(ABC):
    """The tests that a backend must pass. They train with a real Trainer, and compare with NumPy.

    Subclass this as `TestSomething`, write `dense`, `tanh`, `batch_norm` and `sequential` in the
    backend's framework, and run pytest.

    Attributes:
        amp_dtypes: The mixed-precision types that the backend offers.
    """

    amp_dtypes: Sequence[str] = ("float16", "bfloat16")

    @abstractmethod
    def dense(self, weight: Values, bias: Values) -> Any:
        """Build a layer that computes `x @ weight.T + bias`.

        Args:
            weight: Its initial weight, of shape (outputs, inputs).
            bias: Its initial bias, of shape (outputs,).

        Returns:
            The layer, in the arrays' dtype. Its weight comes first, and its bias is named "bias".
        """

    @abstractmethod
    def tanh(self) -> Any:
        """Return a layer that applies tanh."""

    @abstractmethod
    def batch_norm(self, features: int) -> Any:
        """Build a float64 BatchNorm.

        Args:
            features: The width of its inputs, whose shape is (batch, features).

        Returns:
            The layer.
        """

    @abstractmethod
    def sequential(self, layers: list[Any]) -> Any:
        """Build a model that calls layers in turn.

        Args:
            layers: Results of the four builders.

        Returns:
            The model.
        """

    def _network(self, norm: bool = False) -> Any:
        weights = _initial_weights()
        middle = [self.batch_norm(6), self.tanh()] if norm else [self.tanh()]
        return self.sequential([self.dense(*weights[:2]), *middle, self.dense(*weights[2:])])

    def test_arrays_survive_a_round_trip(self) -> None:
        """NumPy arrays keep their values and dtype on the way to the framework and back."""
        model = self._network()
        backend = backend_of_model(model)
        for values in (np.array([[1 / 3, -2.0]]), np.ones(2, "float32"), np.array([2**40 + 1])):
            array = backend.arrays.from_numpy(values, backend.model(model).device)
            assert backend.arrays.is_array(array)
            assert to_numpy(array).dtype == values.dtype
            assert_array_equal(to_numpy(array), values)

    def test_arrays_reach_a_file_in_their_own_type_and_only_ties_are_shared(self) -> None:
        """`to_numpy_briefly` keeps bfloat16 if the backend has it. A copy has its own identity."""
        model = self._network()
        backend = backend_of_model(model)
        arrays = backend.arrays
        values = np.array([1.5, -(2.0**-100)], bfloat16 if arrays.has_bfloat16 else np.float32)
        array = arrays.from_numpy(values, backend.model(model).device)
        assert arrays.to_numpy_briefly(array).tobytes() == values.tobytes()
        assert_array_equal(to_numpy(array), values.astype(np.float32), strict=True)
        assert arrays.identity(array) == arrays.identity(array)
        assert arrays.identity(array) != arrays.identity(arrays.copy(array))

    def test_named_losses_and_their_gradients(self) -> None:
        """Each named loss and its gradient are right, also with soft and ignored labels."""
        output = np.random.RandomState(0).randn(4, 3) * 5
        output[0, 0] = 0
        soft = np.random.RandomState(1).dirichlet(np.ones(3), 4)
        cases: list[Any] = [(name, soft) for name in ("mse", "l1", "bce_with_logits")]
        cases += [("cross_entropy", t) for t in (soft, np.arange(4) % 3, np.array([2, -100, 0, 1]))]
        for name, target in cases:
            layer = self.dense(output.T.copy(), np.zeros(3))  # Gives `output` for an identity.
            trainer = _train(layer, optim.SGD(1.0), [(np.eye(4), target)], loss_fn=name)
            loss, gradient = reference.loss_and_gradient(name, output, target)
            assert_allclose(trainer.metric_storage["total_loss"].latest, loss, 1e-9, err_msg=name)
            assert_allclose(output - _state(layer)[0].T, gradient, atol=1e-9, err_msg=name)

    def test_each_optimizer_over_200_steps_of_warmup_and_cosine_with_clipping(self) -> None:
        """Each optimizer of `nt.optim` follows its update rule to within 5e-6."""
        batches = _batches([8] * 5)
        for spec in SPECS:
            network = self._network()
            options: Any = {"by_epoch": False, "warmup_t": 20, "clip_grad_norm": 0.5}
            _train(network, spec, batches * 40, schedules.Cosine(200), **options)
            weights = _initial_weights()
            optimizers = [reference.ReferenceOptimizer(spec) for _ in weights]
            for t, batch in enumerate(batches * 40):
                lr = spec.lr * (t / 20 if t < 20 else (1 + math.cos(math.pi * t / 200)) / 2)
                clipped = reference.clip_by_norm(reference.network_gradients(weights, *batch), 0.5)
                each = zip(optimizers, weights, clipped, strict=True)
                weights = [opt.updated(w, g, lr, spec.weight_decay) for opt, w, g in each]
            _assert_close(_state(network), weights, 5e-6, str(spec))

    def test_groups_and_clipping_by_value(self) -> None:
        """A parameter group gets its own settings, and `clip_grad_value` clamps gradients."""
        network, [batch] = self._network(), _batches([8])
        groups: Any = {"*.bias": {"lr": 0.5, "weight_decay": 0}}
        spec = optim.SGD(0.25, weight_decay=0.125, groups=groups)
        _train(network, spec, [batch], clip_grad_value=0.0625)
        weights = _initial_weights()
        gradients = [g.clip(-0.0625, 0.0625) for g in reference.network_gradients(weights, *batch)]
        expected = [
            w - (0.5 * g if w.ndim == 1 else 0.25 * (g + 0.125 * w))
            for w, g in zip(weights, gradients, strict=True)
        ]
        _assert_close(_state(network), expected, 1e-12)

    def test_accumulation_weighs_batches_by_their_samples(self) -> None:
        """Accumulating batches of unequal size equals one large batch."""
        network = self._network()
        _train(network, optim.SGD(1.0), _batches([8, 8, 8, 3]), accumulate=4)
        weights = _initial_weights()
        gradients = reference.network_gradients(weights, *_batches([27])[0])
        _assert_close(
            _state(network), [w - g for w, g in zip(weights, gradients, strict=True)], 1e-12
        )

    def test_a_bad_batch_changes_nothing(self) -> None:
        """A NaN batch leaves no trace in the weights or statistics, whether skipped or raised."""
        first, second = _batches([8, 8])
        bad = (first[0] * np.nan, first[1])
        clean, skipping, raising = (self._network(norm=True) for _ in range(3))
        _train(clean, optim.Adam(0.1), [first, second])
        _train(skipping, optim.Adam(0.1), [bad, first, bad, second], on_nonfinite="skip")
        _assert_close(_state(skipping), _state(clean), 0)
        try:
            _train(raising, optim.Adam(0.1), [first, second, bad])
        except NonFiniteError:
            _assert_close(_state(raising), _state(clean), 0)
        else:
            raise AssertionError("A NaN loss did not raise.")

    def test_evaluating_and_freezing_leave_statistics_alone(self) -> None:
        """A BatchNorm changes neither in evaluation nor while frozen, and trains once unfrozen."""
        norm, batches = self.batch_norm(4), _batches([8, 8])
        network = self.sequential([norm, self._network()])
        before = _state(norm)
        evaluate(network, batches, "mse")
        freeze_module(norm)
        _train(network, optim.SGD(0.1, weight_decay=0.1), batches)
        _assert_close(_state(norm), before, 0)
        unfreeze_module(norm)
        _train(network, optim.SGD(0.1), batches)
        assert all((new != old).any() for new, old in zip(_state(norm), before, strict=True))

    def test_a_checkpoint_resumes_to_the_bit(self) -> None:
        """A resumed run ends with exactly the weights of an uninterrupted one."""
        batches = _batches([8, 8, 8, 8])
        for spec in SPECS:
            whole, resumed = self._network(norm=True), self._network(norm=True)
            _train(whole, spec, batches)
            with tempfile.TemporaryDirectory() as folder:
                _train(self._network(norm=True), spec, batches, max_iters=2, work_dir=folder)
                _train(resumed, spec, batches, work_dir=folder)
            _assert_close(_state(resumed), _state(whole), 0, str(spec))

    def test_mixed_precision_rounds_in_the_low_type_over_float32_weights(self) -> None:
        """Layers compute in each of `amp_dtypes`, and the weights stay in float32."""
        weight = 1 + 2.0**-9 + 2.0**-14  # float16 keeps the second term; bfloat16 neither.
        rounded = {None: weight, "float16": 1 + 2.0**-9, "bfloat16": 1.0}
        for low_type in (*self.amp_dtypes, None):
            layer = self.dense(np.full((1, 1), weight, "float32"), np.zeros(1, "float32"))
            batch = np.ones((4, 1)), np.zeros((4, 1))
            options: Any = {"enable_amp": low_type is not None, "amp_dtype": low_type}
            trainer = _train(layer, optim.SGD(0.0), [batch], loss_fn="l1", **options)
            assert trainer.metric_storage["total_loss"].latest == rounded[low_type], low_type
            assert _state(layer)[0].item() == weight


def _initial_weights() -> list[Values]:
    generator = np.random.RandomState(0)
    return [generator.randn(*shape) / 2 for shape in ((6, 4), (6,), (2, 6), (2,))]


def _batches(sizes: Sequence[int]) -> list[tuple[Values, Values]]:
    generator = np.random.RandomState(1)
    inputs = generator.randn(sum(sizes), 4)
    targets = np.sin(inputs @ generator.randn(4, 2))
    ends = np.cumsum(sizes)[:-1]
    return list(zip(np.split(inputs, ends), np.split(targets, ends), strict=True))


def _train(model: Any, spec: Any, batches: Any, schedule: Any = None, **options: Any) -> Trainer:
    with tempfile.TemporaryDirectory() as folder:
        defaults: Any = {"max_iters": len(batches), "loss_fn": "mse", "work_dir": folder}
        trainer = Trainer(model, spec, schedule, batches, checkpoint_period=0, **defaults | options)
        trainer.train()
    return trainer


def _state(model: Any) -> list[Values]:
    return [to_numpy(a).copy() for a in wrap_model(model).state().values()]


def _assert_close(
    actual: list[Values], expected: list[Values], tolerance: float, note: str = ""
) -> None:
    for have, want in zip(actual, expected, strict=True):
        assert_allclose(have, want, 0, tolerance * np.abs(want).max(), False, note)
