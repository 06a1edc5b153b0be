# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs the trials for one model, and compares what the ranks did with plain PyTorch in this process."""

import copy
import math
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from deepspeed.runtime.hf_internals import models

from . import batches as made
from .oracle import (FLOOR, LEARNING_RATE, TOLERANCE, Step, Weights, labelled_tokens, model_loss, plain_step,
                     relative_errors, token_mean, whole_weights)
from .ranks import Ranks, Stop
from .report import EXACT, FAILED, MISMATCH, NOT_TRIED, REFUSED, UNBUILT, Check, Report
from .settings import Settings
from .small_model import CannotBuild, Loader, describe, write_small_model
from .trial import Trial, run_trial


def verify(config: Any,
           settings: Settings,
           ranks: Ranks,
           *,
           seed: int = 0,
           trust_remote_code: bool = False,
           **options: Any) -> Report:
    """`config` is the large model's, and `options` are those of a Trial."""
    report = Report(config.model_type,
                    ranks.count,
                    ranks.backend,
                    settings.stage,
                    settings.sp_size,
                    notes=list(settings.notes))
    with tempfile.TemporaryDirectory(prefix="ds_verify-") as name:
        try:
            trial = Trial(Path(name), Loader.of(config, trust_remote_code), settings, **options)
            comparison = _Comparison(trial, config, seed, report)
        except CannotBuild as error:
            report.checks.append(Check("build", UNBUILT, reason=str(error)))
        else:
            comparison.run(ranks)
    return report


class _Comparison:

    def __init__(self, trial: Trial, config: Any, seed: int, report: Report) -> None:
        self._trial, self._seed, self._report = trial, seed, report
        # Flex attention takes no narrower heads.
        head_width = 8 if report.backend == "gloo" else 16
        self._uses_cache = getattr(models.text_config(config), "use_cache", False) and not trial.checkpointing
        self._model = write_small_model(config, trial.loader, trial.folder / "model", seed, self._try_out, head_width)
        trial.prepare(self._model)
        text = models.text_config(self._model.config)
        default = self._model.config._attn_implementation
        if trial.attention is None and default == "eager" and getattr(self._model, "_supports_flex_attn", False):
            if report.backend != "gloo":
                trial.attention = "flex_attention"
            elif report.sp_size > 1:
                report.notes.append("This model has no sdpa, so it can be checked under SP only on GPUs.")
        report.small_model = (
            f"{self._model.num_parameters():,} parameters, "
            f"{getattr(text, 'num_hidden_layers', '?')} layers, {trial.attention or default} attention")
        if not trial.training:
            report.notes.append("It ran in eval mode, since this model draws random numbers in training. "
                                "No layer is checkpointed there.")

    def _try_out(self, model: Any) -> None:
        """Also finds the mode in which the model is not random."""
        (batch, *_), trial = self._batches(model, "plain"), self._trial
        for trial.training in (True, False):
            first, second = (model_loss(trial.prepare(model), batch) for _ in range(2))
            if first == second:
                first.backward()
                return model.zero_grad()
        raise CannotBuild("Its loss is NaN, or differs from call to call.")

    def _batches(self, model: Any, kind: str) -> list[dict]:
        settings = self._trial.settings
        # Such a RoPE remembers the longest batch that its own process has seen.
        varies = not models.rope_depends_on_length(models.text_config(model.config))
        return [
            made.make_batch(kind, model, 100 * self._seed + number, number % 4 * varies)
            for number in range(settings.ranks // settings.sp_size * settings.accumulation)
        ]

    def run(self, ranks: Ranks) -> None:
        load: list[Check] = []
        steps: list[Check] = []
        save: list[Check] = []
        for kind in made.KINDS:
            batches = self._batches(self._model, kind)
            try:
                want = self._plain(kind, batches)
            except Exception as error:
                steps.append(Check(kind, NOT_TRIED,
                                   reason=f"Plain PyTorch fails on a {kind} batch. {describe(error)}"))
                continue
            if (stop := ranks.run(run_trial, self._trial, batches, not save)) is not None:
                steps.append(_stopped(kind, stop))
                if stop.is_refusal and kind != "plain":
                    continue
                break
            results = [torch.load(self._trial.folder / f"{rank}.pt") for rank in range(ranks.count)]
            steps.append(self._judge_step(kind, results, want))
            if not save:
                load, save = [self._judge_load(results)], [self._judge_save(results[0]["trained"])]
        if all(check.result == NOT_TRIED for check in steps):
            steps = [Check("build", UNBUILT, reason=steps[0].reason)]
        self._report.checks += [*load, *steps, *save]

    def _plain(self, kind: str, batches: list[dict]) -> Step:
        model = copy.deepcopy(self._model)
        loss_of = self._packed_loss(model, batches[0]) if kind == "packed" else model_loss
        weights = list(map(labelled_tokens, batches)) if self._trial.settings.has_block else None
        step = plain_step(model, batches, loss_of, lr=LEARNING_RATE, weights=weights)
        if not math.isfinite(step.grad_norm or 0):
            raise ArithmeticError("The gradient is not finite.")
        return step

    def _packed_loss(self, model: Any, batch: dict) -> Callable:
        """The loss that is right for packed batches. A note says if their documents see each other."""
        has_sp, notes = self._trial.settings.sp_size > 1, self._report.notes
        if made.documents_see_each_other(model, batch):
            note = "Plain transformers lets this model's packed documents see each other"
            if has_sp:
                notes.append(f"{note}. SP does not, so it was compared with each one alone.")
                return lambda model, batch: token_mean(model, made.documents_of(batch))
            notes.append(f"{note}, and so does this set-up.")
        elif not has_sp and self._uses_cache and made.documents_see_each_other(model, batch, use_cache=True):
            notes.append("Pass use_cache=False, as Trainer does. With this model's default, packed documents see each "
                         "other.")
        return model_loss

    def _judge_step(self, kind: str, results: list[dict], want: Step) -> Check:
        wanted = [self._trial.batches_of(rank, want.losses) for rank in range(len(results))]
        loss_error, _ = _worst([_numbered(result["losses"] for result in results)], _numbered(wanted))
        error, name = _worst([result["update"] for result in results], want.update, FLOOR)
        return Check(kind, EXACT if max(error, loss_error) < TOLERANCE else MISMATCH, loss_error, error, name)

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
            return Check("save", MISMATCH, reason=f"The saved model does not open. {describe(error)}")


def _stopped(name: str, stop: Stop) -> Check:
    return Check(name, REFUSED, reason=stop.reason) if stop.is_refusal else Check(
        name, FAILED, reason=stop.reason, traceback=stop.trace or None)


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
