"""`train`."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from compiler.declared import checked, flag_of
from compiler.errors import LimitError, OptionError
from compiler.files import PathLike
from compiler.ir import DType
from compiler.ops import Array
from compiler.target import Chip
from npusim.batch.schedule import Pool
from npusim.options.settings import OPTIONS, Settings
from npusim.options.spelling import words_of
from npusim.results.encoding import plain
from npusim.results.schema import columns_of
from npusim.training import tables, values
from npusim.training.advice import advice_for
from npusim.training.flags import Request, request_of
from npusim.training.framework import PREFIX, Framework, fitted_framework, without_costs
from npusim.training.job import SEQUENCES_A_CHIP, Job
from npusim.training.layers import numbers_in
from npusim.training.memory import fits
from npusim.training.models import located, trained_model
from npusim.training.options import OF_SETTINGS, TRAINING_OPTIONS, Training
from npusim.training.probes import sample
from npusim.training.result import TrainingResult
from npusim.training.search import search as searched
from npusim.training.space import Space, too_large
from npusim.training.step import Step, simulate_step
from npusim.training.summary import summarise
from npusim.training.wording import launch_line, size_words
from workloads.llm.decoder import Decoder, load_with_weights

_DTYPE_FLAGS = {"fp16": {"fp16": True}, "bf16": {"bf16": True}, "fp32": {"bf16": False}}


@dataclass(frozen=True)
class Question:
    """All that the user gave, checked and loaded."""

    model: PathLike
    request: Request
    settings: Settings
    training: Training
    decoder: Decoder
    framework: Framework
    tokens: Array | None

    @staticmethod
    def of(model: PathLike, keywords: Mapping[str, Any]) -> "Question":
        request = request_of(keywords)
        own = {name: value for name, value in request.keywords.items() if name not in OF_SETTINGS}
        settings = Settings.of(**{name: value for name, value in request.keywords.items() if name in OF_SETTINGS})
        if (dtype := str(settings.params.get("dtype", "")).lower()) in _DTYPE_FLAGS:
            own = _DTYPE_FLAGS[dtype] | own
        training = checked(Training, own)
        tokens = values.read_tokens(training.inputs) if training.inputs else None
        for name, size in zip(("global_batch_size", "seq_length"), () if tokens is None else tokens.shape):
            if getattr(training, name) not in (None, size):
                raise OptionError(f"{flag_of(name)} is {getattr(training, name)}, but input_ids has {size}.")
            training = replace(training, **{name: size})
        decoder = trained_model(
            model, request.sizes, settings.params, len(set(numbers_in(training.noop_layers, "--noop-layers")))
        )
        costs = {key.removeprefix(PREFIX): value for key, value in without_costs(settings)[1].items()}
        return Question(model, request, settings, training, decoder, fitted_framework().overridden(costs), tokens)

    def job(self, training: Training) -> Job:
        hardware = without_costs(self.settings)[0]
        return Job.of(self.decoder, chip := hardware.chip(), hardware.system(chip), training)

    def space(self) -> Space:
        if not self.training.chips:
            raise OptionError("--search needs --chips.")
        own = self.training
        first = self.job(Training(global_batch_size=1, seq_length=own.seq_length, bf16=own.bf16, fp16=own.fp16))
        batch = self.training.global_batch_size or SEQUENCES_A_CHIP * self.training.chips
        return Space(
            first,
            replace(self.training, seq_length=first.recipe.length, global_batch_size=batch),
            self.request.keywords,
        )

    def arguments(self, training: Training) -> list[str]:
        """Those of `npusim train`."""
        first = [os.fspath(self.model)] if self.model else size_words(self.request.sizes)
        return [*first, *words_of(self.settings.keywords, OPTIONS), *words_of(asdict(training), TRAINING_OPTIONS)]


def train(
    model: PathLike = "",
    soc: PathLike | Chip | None = None,
    *,
    search: bool = False,
    advise: bool = False,
    out: PathLike | None = None,
    workers: int | None = 0,
    scheduler: str | None = None,
    **options: Any,
) -> TrainingResult:
    """Simulate one step of training a language model: a built-in name, a config.json or its folder, or a hub's name.

    `options` are the flags of `npusim train`, such as `chips=64`, `tp=8` or `use_ascend_mc2=True`, with `params` and
    `overrides` as for `compile`, and `scripts` for --from. With `search`, it is the quickest layout's step.
    """
    question = Question.of(model, {"soc": soc, **options})
    found = searched(question.space(), question.framework, Pool(workers, scheduler)) if search else []
    job = question.job(found[0][0] if found else question.training)
    if not question.settings.options.allow_oversize and not fits(job):
        raise LimitError(too_large(job))
    step = simulate_step(job, question.framework)
    record = {
        "summary": summarise(step, question.framework),
        "settings": question.settings.keywords | asdict(job.training),
        "train": question.arguments(job.training),
        "launch": launch_line(job, question.request.sizes),
        "candidates": [{**summary, "train": question.arguments(training)} for training, summary in found],
        "advice": advice_for(step, question.framework) if advise else None,
        "warnings": _warnings(question, job),
    }
    result = TrainingResult(plain(record), lambda name: _file(name, step, question.framework))
    if question.tokens is not None:
        _add_values(result, question, job, question.tokens)
    if out:
        result.save(out)
    return result


def _add_values(result: TrainingResult, question: Question, job: Job, tokens: Array) -> None:
    """In fp32, unless the user chose a dtype."""
    params = {**question.settings.params, "quant": "none"}
    checkpoint = load_with_weights(located(question.model), params)[1] if question.model else None
    is_chosen = job.training.fp16 or job.training.bf16
    computed = values.compute(job, tokens, checkpoint, job.dtype if is_chosen else DType.FP32)
    result.summary |= {"loss": computed.loss, "grad_norm": computed.grad_norm, "random_weights": not checkpoint}
    result.gradients = computed.gradients


def _warnings(question: Question, job: Job) -> list[str]:
    parts = {job.part(slot): None for chunk in job.chunks for slot in chunk.slots}
    of_parts = [warning for part in parts for warning in part.writer.builder.info.warnings]
    of_parts += [warning for part in parts for warning in sample(part, "forward", job.chip, job.system).warnings]
    return list(dict.fromkeys([*question.request.warnings, *job.model.warnings, *of_parts]))


def _file(name: str, step: Step, framework: Framework) -> bytes:
    from npusim.results.parquet import parquet_bytes

    if name == "trace.json":
        return tables.training_trace(step)
    if name == "passes.parquet":
        return parquet_bytes(tables.pass_rows(step), columns_of(tables.PassRow))
    if name == "stages.parquet":
        return parquet_bytes(tables.stage_rows(step), columns_of(tables.StageRow))
    return parquet_bytes(tables.launch_rows(step, framework), columns_of(tables.LaunchRow))
