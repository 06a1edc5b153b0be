# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs the trials for one model, and compares what the ranks did with plain PyTorch in this process."""

import copy
import dataclasses
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from deepspeed.runtime.hf_internals import models, small_configs

from .batches import kinds_for, make_batch
from .documents import attends_across_documents, each_document_alone
from .oracle import (FLOOR, LEARNING_RATE, TOLERANCE, Batch, LossFunction, Step, Weights, labelled_tokens, model_loss,
                     plain_step, relative_errors, whole_weights)
from .precision import MARGIN, StepErrors, Precision, error_limits, needs_16_bits
from .ranks import RankPool, RankFailure
from .report import EXACT, FAILED, MISMATCH, NOT_TRIED, REFUSED, UNBUILT, Check, Report
from .settings import Settings
from .small_model import CannotBuild, ModelLoader, describe_error, round_small_model, write_small_model
from .trial import Trial, run_trial

# Under a wider limit, a halved gradient would pass.
_MAX_USEFUL_LIMIT = 0.5
NO_IMAGES = "Images were not checked, since this model does not take the made-up ones."


def verify(config: PretrainedConfig,
           settings: Settings,
           ranks: RankPool,
           *,
           seed: int = 0,
           trust_remote_code: bool = False,
           **options: Any) -> Report:
    """Check a small model of this kind under `settings`. A fault of the model or of the ranks is reported, not raised.

    Args:
        config: that of the full-size model.
        options: fields of a Trial, such as `attention` and `checkpointing`.
    """
    report = Report(config.model_type,
                    ranks.count,
                    ranks.backend,
                    settings.stage,
                    settings.sp_size,
                    notes=list(settings.notes))
    with tempfile.TemporaryDirectory(prefix="ds_verify-") as name:
        try:
            trial = Trial(Path(name), ModelLoader.of(config, trust_remote_code), settings, **options)
            comparison = _Comparison(trial, config, seed, report)
        except CannotBuild as error:
            report.checks.append(Check("build", UNBUILT, reason=str(error)))
        else:
            comparison.run(ranks)
    return report


class _Comparison:

    def __init__(self, trial: Trial, config: PretrainedConfig, seed: int, report: Report) -> None:
        self._trial, self._seed, self._report = trial, seed, report
        self._losses: dict[str, LossFunction] = defaultdict(lambda: model_loss)
        # Flex attention takes no narrower heads.
        head_dim = 8 if report.backend == "gloo" else 16
        self._model = write_small_model(config, trial.loader, trial.folder / "model", seed, self._try_out, head_dim)
        self._uses_cache = getattr(models.text_config(config), "use_cache", False) and not trial.checkpointing
        trial.prepare(self._model)
        text = models.text_config(self._model.config)
        default = self._model.config._attn_implementation
        if needs_16_bits(trial.attention):
            report.notes.append(f"The steps in fp32 ran with {default}.")
        report.small_model = (
            f"{self._model.num_parameters():,} parameters, "
            f"{getattr(text, 'num_hidden_layers', '?')} layers, {trial.attention or default} attention")
        report.layer_kinds = models.layer_kinds(models.path_to_backbone(self._model)[-1])
        if not trial.training:
            report.notes.append("It ran in eval mode, since this model draws random numbers in training. "
                                "No layer is checkpointed there.")

    def _try_out(self, model: PreTrainedModel) -> None:
        """Also finds the mode in which the model is not random."""
        (batch, *_), trial = self._batches(model, "plain"), self._trial
        with torch.device("meta"):
            fresh = type(model)(copy.deepcopy(model.config))
        trial.frozen = [name for name, param in fresh.named_parameters() if not param.requires_grad]
        for trial.training in (True, False):
            first, second = (model_loss(trial.prepare(model), batch) for _ in range(2))
            if first == second:
                first.backward()
                return model.zero_grad()
        raise CannotBuild("Its loss is NaN, or differs from call to call.")

    def _batches(self, model: PreTrainedModel, kind: str) -> list[Batch]:
        settings = self._trial.settings
        # Such a RoPE remembers the longest batch that its own process has seen.
        varies = not models.rope_depends_on_length(models.text_config(model.config))
        return [
            make_batch(kind, model, 100 * self._seed + number, number % 4 * varies)
            for number in range(settings.ranks // settings.sp_size * settings.accumulation)
        ]

    def run(self, ranks: RankPool) -> None:
        """Add the checks to the report: in fp32, and then in 16 bits if the config trains in them."""
        trial, report = self._trial, self._report
        wanted, untried = self._references()
        if not wanted:
            report.checks.append(Check("build", UNBUILT, reason=untried[0].reason))
            return
        flash = needs_16_bits(trial.attention)
        in_fp32 = dataclasses.replace(trial, attention=None) if flash else trial
        checks = self._round(ranks, in_fp32, wanted, StepErrors(TOLERANCE, TOLERANCE), untried)
        if flash and checks[0].result == REFUSED:
            report.notes.append(f"It could not run in fp32, without {trial.attention}. {checks[0].reason}")
            checks = []
        report.checks += checks
        # A set-up that stopped would only stop again.
        if trial.settings.precision is not None and (not checks or checks[-1].name == "save"):
            for check in self._round_in_16_bits(ranks, trial.settings.precision, list(wanted)):
                report.checks.append(dataclasses.replace(check, name=f"{trial.settings.precision.name} {check.name}"))

    def _references(self) -> tuple[dict[str, Step], list[Check]]:
        """The right step for each kind of batch, and the kinds that have none."""
        wanted, untried = {}, []
        for kind in kinds_for(self._model):
            try:
                if kind == "packed":
                    self._choose_losses(copy.deepcopy(self._model), self._batches(self._model, kind)[0])
                elif kind == "padded" and models.pools_a_sequence(self._model) and self._leaves_out_padding():
                    self._losses[kind] = each_document_alone
                wanted[kind] = self._plain(copy.deepcopy(self._model), kind)
            except Exception as error:
                reason = f"Plain PyTorch fails on a {kind} batch. {describe_error(error)}"
                if kind == "images":
                    self._report.notes.append(f"{NO_IMAGES} {describe_error(error)}")
                else:
                    untried.append(Check(kind, NOT_TRIED, reason=reason))
        return wanted, untried

    def _round(self, ranks: RankPool, trial: Trial, wanted: dict[str, Step], limit: StepErrors,
               untried: list[Check]) -> list[Check]:
        load: list[Check] = []
        steps: list[Check] = []
        save: list[Check] = []
        for kind, want in wanted.items():
            if (failure := ranks.run(run_trial, trial, self._batches(self._model, kind), not save)) is not None:
                steps.append(_failed_check(kind, failure))
                if failure.is_refusal and kind != "plain":
                    continue
                break
            results = [torch.load(trial.folder / f"{rank}.pt") for rank in range(ranks.count)]
            steps.append(self._judge_step(kind, results, want, limit))
            self._report.gathered = results[0]["gathered"]
            if not save:
                load, save = [self._judge_load(results)], [self._judge_save(results[0]["trained"])]
        return [*load, *steps, *untried, *save]

    def _round_in_16_bits(self, ranks: RankPool, precision: Precision, kinds: list[str]) -> list[Check]:
        """All three runs start from the same rounded weights, so that only their arithmetic differs."""
        trial = dataclasses.replace(self._trial, precision=precision)
        try:
            self._model = round_small_model(trial.loader, trial.folder / "model", precision.weights)
            self._avoid_router_choices()
            trial.prepare(self._model)
            wanted = {kind: self._plain(copy.deepcopy(self._model), kind) for kind in kinds}
            unsharded = {kind: self._unsharded(trial, precision, ranks.device, kind, wanted[kind]) for kind in kinds}
        except Exception as error:
            reason = (f"Plain PyTorch fails in {precision.name} on the {ranks.device.type}. {describe_error(error)} "
                      "--dtype fp32 leaves this round out.")
            return [Check("plain", NOT_TRIED, reason=reason)]
        limit = error_limits(unsharded.values(), precision)
        self._report.notes.append(f"In {precision.name}, a step may have {MARGIN} times the worst unsharded error: "
                                  f"{limit.update:.1e}.")
        checks = self._round(ranks, trial, wanted, limit, [])
        for check in checks:
            if check.loss_error is not None:
                check.unsharded_error = unsharded[check.name].update
                if check.result == EXACT and limit.update > _MAX_USEFUL_LIMIT:
                    check.result = NOT_TRIED
                    check.reason = (f"In {precision.name} this model's own rounding would hide a halved gradient. "
                                    "--dtype fp32 leaves this round out.")
        return checks

    def _avoid_router_choices(self) -> None:
        """Rounding flips some, and the error of that would hide a fault."""
        loader, folder = self._trial.loader, self._trial.folder / "model"
        config = copy.deepcopy(self._model.config)
        if not small_configs.choose_all_experts(models.text_config(config)):
            return
        config.save_pretrained(folder)
        try:
            model_loss(self._trial.prepare(loader.load(folder)), self._batches(self._model, "plain")[0])
        except Exception:
            # Some routers are written for one number of choices.
            return self._model.config.save_pretrained(folder)
        self._model = loader.load(folder)
        self._report.notes.append("In 16 bits each token went to all experts, since rounding flips a router's choice.")

    def _unsharded(self, trial: Trial, precision: Precision, device: torch.device, kind: str,
                   want: Step) -> StepErrors:
        """What the dtype and the attention kernel alone do to a step, on the ranks' kind of device."""

        def scaled_loss(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
            with precision.autocast(device):
                loss = self._losses[kind](model, {key: tensor.to(device) for key, tensor in batch.items()})
            return loss.float() * precision.loss_scale

        step = self._plain(trial.load().to(device), kind, scaled_loss, LEARNING_RATE / precision.loss_scale)
        losses = _numbered([[loss / precision.loss_scale for loss in step.losses]])
        errors = StepErrors(
            _worst([losses], _numbered([want.losses]))[0],
            _worst([step.update], want.update, FLOOR)[0])
        if not math.isfinite(sum(errors)):
            raise ArithmeticError("The update is not finite.")
        return errors

    def _plain(self,
               model: PreTrainedModel,
               kind: str,
               loss_of: LossFunction | None = None,
               lr: float = LEARNING_RATE) -> Step:
        batches = self._batches(model, kind)
        weights = list(map(labelled_tokens, batches)) if self._trial.settings.has_block else None
        step = plain_step(model, batches, loss_of or self._losses[kind], lr=lr, weights=weights)
        if not math.isfinite(step.grad_norm or 0):
            raise ArithmeticError("The gradient is not finite.")
        return step

    def _leaves_out_padding(self) -> bool:
        """An encoder may pool a padding token. Long RoPE and a query temperature count padding on one device too."""
        model = self._model
        counts_padding = (models.rope_depends_on_length(models.text_config(model.config))
                          or any(map(models.has_query_temperature, model.modules())))
        layers = models.attention_layers(models.path_to_backbone(model)[-1]).values()
        is_causal = not models.pools_a_sequence(model) or (bool(layers) and all(
            getattr(layer, "is_causal", models.uses_the_registry(layer)) for layer in layers))
        return self._trial.settings.sp_size > 1 and is_causal and not counts_padding

    def _choose_losses(self, model: PreTrainedModel, packed: Batch) -> None:
        """Each document alone, if the set-up is to keep them apart. A note says if plain transformers does not."""
        settings, notes = self._trial.settings, self._report.notes
        leaks, note = attends_across_documents(model, packed), "Plain transformers lets this model's packed documents "
        if settings.sp_size > 1 or settings.has_block:
            # It follows the highest position of the batch, also on one device.
            has_long_rope = models.rope_depends_on_length(models.text_config(model.config))
            self._losses["packed"] = model_loss if has_long_rope and not leaks else each_document_alone
            self._losses["padded"] = each_document_alone if self._leaves_out_padding() else model_loss
            notes += [f"{note}see each other. SP does not, so it was compared with each one alone."] * leaks
        elif leaks:
            notes.append(f'{note}see each other, and so does this set-up. "sequence_parallel": {{"size": 1}} keeps '
                         "them apart.")
        elif self._uses_cache and attends_across_documents(model, packed, use_cache=True):
            notes.append("Pass use_cache=False, as Trainer does. With this model's default, packed documents see each "
                         "other.")

    def _judge_step(self, kind: str, results: list[dict], want: Step, limit: StepErrors) -> Check:
        wanted = [self._trial.batches_of(rank, want.losses) for rank in range(len(results))]
        loss_error, _ = _worst([_numbered(result["losses"] for result in results)], _numbered(wanted))
        error, name = _worst([result["update"] for result in results], want.update, FLOOR)
        return Check(kind, EXACT if error < limit.update and loss_error < limit.loss else MISMATCH, loss_error, error,
                     name)

    def _judge_load(self, results: list[dict]) -> Check:
        want, settings = whole_weights(self._model), self._trial.settings
        check = _same("load", [result["loaded"] for result in results], want)
        shard = sum(-(-tensor.numel() // settings.ranks) for tensor in want.values())
        held = max(result["held"] for result in results)
        if settings.stage == 3 and held > shard:
            return Check("load", MISMATCH, reason=f"A rank held {held:,} weights, and its shard has {shard:,}.")
        return check

    def _judge_save(self, trained: Weights) -> Check:
        try:
            return _same("save", [whole_weights(self._trial.loader.load(self._trial.folder / "saved"))], trained)
        except Exception as error:
            return Check("save", MISMATCH, reason=f"The saved model does not open. {describe_error(error)}")


def _failed_check(name: str, failure: RankFailure) -> Check:
    return Check(name, REFUSED, reason=failure.reason) if failure.is_refusal else Check(
        name, FAILED, reason=failure.reason, traceback=failure.trace or None)


def _numbered(losses_of_each_rank: Iterable[list[float]]) -> Weights:
    return {
        f"{rank}.{step}": torch.tensor(loss, dtype=torch.float64)
        for rank, losses in enumerate(losses_of_each_rank)
        for step, loss in enumerate(losses)
    }


def _worst(of_each_rank: list[Weights], want: Weights, floor: float = 0.0) -> tuple[float, str]:
    return max(
        (error, name) for got in of_each_rank for name, error in relative_errors(got, want, floor=floor).items())


def _same(name: str, of_each_rank: list[Weights], want: Weights) -> Check:
    error, worst = _worst(of_each_rank, want)
    return Check(name, MISMATCH, error=error, worst_parameter=worst) if error else Check(name, EXACT, error=0.0)
