"""A check-up before a long run."""

from dataclasses import dataclass, field

from neutral_train.backend import random_state
from neutral_train.backend.registry import imported_backends
from neutral_train.debug import data_checks, parameter_checks
from neutral_train.debug.diagnosis_context import DiagnosisContext
from neutral_train.debug.finding import ERROR, Finding
from neutral_train.debug.loss_checks import check_loss
from neutral_train.debug.model_probe import ModelProbe, tree_to_numpy
from neutral_train.debug.overfit import check_overfitting
from neutral_train.debug.post_mortem import cause_of_failure
from neutral_train.engine.state import TrainerLike
from neutral_train.errors import UsageError
from neutral_train.utils.checks import check_int, type_name
from neutral_train.utils.text import cause_line, printable


@dataclass(repr=False)
class Diagnosis:
    """What `diagnose` found. Print it to read it.

    Attributes:
        findings: Each problem, with its severity and its fix.
        skipped: The checks that were not made, and why.
    """

    findings: list[Finding] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether nothing was found."""
        return not self.findings

    def __repr__(self) -> str:
        lines = [f"{each.severity} [{each.check}] {each.message}" for each in self.findings]
        lines = (lines or ["No findings."]) + [f"Not checked: {each}" for each in self.skipped]
        return "\n".join(map(printable, lines))


def diagnose(trainer: TrainerLike, *, num_batches: int = 20, overfit_steps: int = 100) -> Diagnosis:
    """Check the data, the loss and the parameters, then try to overfit a few samples.

    It works on copies, so the run stays as it was.

    Args:
        trainer: Before or after its `train`.
        num_batches: How many of the first batches to read.
        overfit_steps: The updates to try. 0 leaves that check out.

    Example:
        model, batches = nn.Linear(4, 2), [(np.random.rand(8, 4), np.random.rand(8, 2))]
        trainer = nt.Trainer(model, nt.optim.Adam(), None, batches, max_epochs=1, loss_fn="mse")
        print(nt.debug.diagnose(trainer))
    """
    if not hasattr(trainer, "run_state"):
        raise UsageError(f"diagnose needs a Trainer, not {type_name(trainer)}.")
    if trainer.run_state.progress.num_iters_in_window:
        raise UsageError(
            "diagnose cannot run inside an accumulation window. Call it before train()."
        )
    count, steps = (
        check_int("num_batches", num_batches, 1),
        check_int("overfit_steps", overfit_steps),
    )
    probe, report = ModelProbe(trainer.model), Diagnosis()

    if any("bfloat16" in str(getattr(a, "dtype", "")) for a in probe.model.state().values()):
        probe.float_type = "float32"  # The batches pass through NumPy, which lacks that type.

    def read_batches() -> list[object]:
        unpack = probe.arrays.unpack_batch
        return [
            tree_to_numpy(unpack(batch) or batch) for batch in trainer.run_state.stream.peek(count)
        ]

    with random_state.preserved(imported_backends()):
        batches = probe.arrays.with_own_rng(read_batches)
    objective = trainer.run_state.objective
    context = DiagnosisContext(
        probe, objective.loss_fn, objective.unpack, batches, objective.step_fn
    )
    report.findings += data_checks.check_data(context)
    if trainer.has_own_step:
        report.findings += parameter_checks.check_initialisation(context, probe.weights())
        report.skipped.append("the loss, gradients and overfitting: train_one_iter is your own.")
        return report
    report.findings += parameter_checks.check_optimizer(context, trainer.run_state.optimizers)
    try:
        report.findings += check_loss(context)
        if not _has_errors(report):
            report.findings += _check_the_step(context)
    except Exception as error:
        cause = cause_of_failure(context.replay(), error, batches[0], None) or ""
        said = cause_line(error)
        report.findings.append(Finding("step", ERROR, f"A step fails with {said} {cause}".strip()))
    if _has_errors(report):
        report.skipped.append("gradients and overfitting: mend the errors first.")
    elif trainer.run_state.progress.num_iters_completed:
        report.skipped.append("overfitting: the model is trained already.")
    elif steps:
        report.findings += check_overfitting(context, steps)
    return report


def _check_the_step(context: DiagnosisContext) -> list[Finding]:
    if fault := context.replay().locate_nonfinite(context.batches[0]):
        return [Finding("nonfinite_step", ERROR, f"The first step gives NaN or infinity. {fault}")]
    return parameter_checks.check_weights_and_gradients(context)


def _has_errors(report: Diagnosis) -> bool:
    return any(
        finding.severity == ERROR and finding.check != "optimizer" for finding in report.findings
    )
