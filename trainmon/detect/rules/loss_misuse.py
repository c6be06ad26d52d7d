"""This module defines the `loss_misuse` rule, which names a loss that is given what it does not expect."""

from typing import ClassVar

from trainmon.detect.diagnosis import LOSS_SERIES, SLOW_SYMPTOMS, SYMPTOMS, DiagnosisRule
from trainmon.detect.rule import Diagnosis
from trainmon.schema.evidence import Evidence
from trainmon.schema.records import StepRecord

# If the graph shows several misuses, the one that is listed first is named. Each template takes the shapes.
_MESSAGES = {
    "one class": "The loss takes a softmax over an axis of size 1, in a tensor of shape {}, so its result is constant.",
    "broadcast": "The loss broadcasts the prediction from {}, so each prediction is held against every target.",
    "softmax twice": "A softmax feeds a loss that wants logits and applies its own softmax, so it gets probabilities.",
    "sigmoid twice": "A sigmoid or softmax feeds a binary cross-entropy that wants logits, so it gets probabilities.",
    "sigmoid before softmax": "A sigmoid feeds a cross-entropy that wants logits, so it gets values between 0 and 1.",
    "no logarithm": "Probabilities feed nll_loss or kl_div, which want log-probabilities.",
    "raw logits": "A layer's raw output feeds nll_loss, which wants log-probabilities, so the loss has no lower bound.",
    "over the batch": "The softmax before the loss runs over axis 0 of {}, which is the batch and not the classes.",
    "targets": "The targets of the binary cross-entropy range from {}, where it wants 0 to 1.",
    "swapped": "The binary cross-entropy gets the labels as its prediction, and the model's output as its target.",
    "out of reach": "The model's last activation gives values from {}.",
    "shifted twice": "Each position is trained to predict the token after the next one.",
    "unshifted": "Each position is trained to predict the token that it is given.",
    "padding": "Of the labels that count in the loss, {} are one token that repeats to the end of a row, as padding "
    "does.",
    "no end": "The labels of the padded rows do not close with an end token, so the model does not learn to stop.",
    "moving target": "The target of the chosen action's value requires grad, so the loss moves the target too.",
    "bounded logits": "A ReLU or tanh feeds a loss that wants logits, which limits how sure the model can be.",
    "negated": "The loss is negated before the backward, so training increases the error.",
}
# These causes leave the numbers healthy.
_OF_TOKENS = ("unshifted", "padding", "no end")
_MAY_BE_MEANT = (*_OF_TOKENS, "moving target", "bounded logits", "negated")


class LossMisuse(DiagnosisRule):
    """`LossMisuse` reports what the graph between the loss and the model shows."""

    name = "loss_misuse"
    advice: ClassVar = {
        "one class": "Give the model one output per class, or use binary_cross_entropy_with_logits for a single "
        "output. Check the softmax's dim.",
        "broadcast": "Give the prediction and the target the same shape: squeeze the (N, 1) one, or unsqueeze the "
        "other.",
        "softmax twice": "Remove the softmax from the end of the model, and pass the logits to the loss.",
        "sigmoid twice": "Remove the sigmoid from the end of the model, and pass the logits to the loss.",
        "sigmoid before softmax": "Remove the sigmoid from the end of the model, and pass the logits to the loss.",
        "no logarithm": "Use log_softmax in place of softmax, or pass the logits to cross_entropy.",
        "raw logits": "Use cross_entropy, or put a log_softmax before nll_loss.",
        "over the batch": "Take the softmax over the classes, with dim=1 or dim=-1.",
        "targets": "Scale the targets to between 0 and 1: a mask may be stored as 255, or labels as -1 and 1.",
        "swapped": "Pass the prediction first and the target second.",
        "out of reach": "Remove the activation after the last layer, or scale the targets to its range.",
        "shifted twice": "Shift the labels once. A model of transformers shifts them itself, so give it the input_ids "
        "as labels.",
        "unshifted": "Unless the model is meant to copy, shift the labels by one. For a masked model, set the labels "
        "of the unmasked tokens to -100.",
        "padding": "Set the labels of the padding to -100, or give the loss its ignore_index.",
        "no end": "If the model is to generate, append the end token and keep its label: masking by the padding's id "
        "hides it if both are one token.",
        "moving target": "Compute the target under torch.no_grad(), or detach it.",
        "bounded logits": "Remove the activation after the last layer, unless the bound is meant.",
        "negated": "Remove the minus sign, unless the model is meant to unlearn: an optimizer minimises.",
    }

    def diagnose(self, record: StepRecord, evidence: Evidence) -> Diagnosis | None:
        cause = next((cause for cause in _MESSAGES if cause in evidence.misuses), None)
        if cause is None or (cause in _MAY_BE_MEANT and evidence.has_objectives):
            return None
        message = _MESSAGES[cause].format(evidence.misuses[cause])
        symptoms = SLOW_SYMPTOMS if cause == "bounded logits" else SYMPTOMS
        explains = ("leaked_labels",) if cause in _OF_TOKENS else (*symptoms, "not_learning")
        if cause in _MAY_BE_MEANT:
            return Diagnosis(cause, LOSS_SERIES, message, record.step, "info", explains)
        return Diagnosis(cause, LOSS_SERIES, message, record.step, explains=explains)
