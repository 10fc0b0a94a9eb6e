"""Which `labels` of a dict batch a transformers model is scored on."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from neutral_train.backend.helpers import IGNORED_LABEL


class Labels:
    def __init__(self, module: nn.Module) -> None:
        model = next((layer for layer in module.modules() if _is_from_transformers(layer)), None)
        self._is_by_sample = type(model).__name__.endswith("ForCTC")
        self._shifts = model is not None and _predicts_the_next_token(model)
        if any(map(_puts_a_prompt_first, module.modules())):  # That predicts the first label.
            self._shifts = False

    def _scored(self, batch: Mapping[str, Any]) -> Any:
        labels = batch.get("shift_labels", batch.get("labels"))
        shifts = self._shifts and "shift_labels" not in batch and getattr(labels, "ndim", 0) > 1
        return labels[..., 1:] if shifts else labels

    def aligned(self, batch: Mapping[str, Any]) -> torch.Tensor:
        labels = self._scored(batch)
        missing = batch["labels"].shape[-1] - labels.shape[-1]  # The last token predicts nothing.
        return functional.pad(labels, (0, missing), value=IGNORED_LABEL)

    def count(self, batch: Mapping[str, Any]) -> int | None:
        labels = self._scored(batch)
        if self._is_by_sample or not hasattr(labels, "shape"):
            return None
        return int((labels != IGNORED_LABEL).sum())


def _puts_a_prompt_first(layer: nn.Module) -> bool:
    kind = getattr(getattr(layer, "active_peft_config", None), "peft_type", None)
    return kind in ("PROMPT_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING")


def _is_from_transformers(layer: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(layer).__mro__)


def _predicts_the_next_token(model: Any) -> bool:
    """The class's name does not tell: BartForCausalLM takes labels that are shifted already."""
    if getattr(model.config, "is_encoder_decoder", False):
        return False
    kinds = [kind for kind in type(model).__mro__ if "forward" in vars(kind)]
    codes = [inspect.unwrap(vars(kind)["forward"]).__code__ for kind in kinds]
    if any(name.startswith("shift") for code in codes for name in code.co_varnames):
        return True
    is_causal = getattr(model, "loss_type", "") in (None, "ForCausalLM", "ForConditionalGeneration")
    return is_causal and any("loss_function" in code.co_names for code in codes)
