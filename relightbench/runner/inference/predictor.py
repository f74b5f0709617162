"""Runs a model on cases, and writes a submission."""

import itertools
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relightbench.benchmarks.registry import find_benchmark
from relightbench.data.cases import Case
from relightbench.data.lighting import require_estimated_lighting
from relightbench.errors import RelightbenchError, format_truncated_list
from relightbench.io import images, storage
from relightbench.metrics.precision import use_full_precision
from relightbench.metrics.torch_ops import convert_pixels_to_float
from relightbench.runner.api import Baseline, Estimator, Relighter
from relightbench.runner.inference import geometry, profiling
from relightbench.runner.inference.errors import explain_model_errors
from relightbench.runner.inference.journal import BatchRecord, Journal
from relightbench.runner.inference.models.adapter import ModelAdapter
from relightbench.runner.inference.models.networks import use_for_inference
from relightbench.runner.inference.randomness import GlobalGenerators, derive_case_seed
from relightbench.runner.torch_utils import enable_determinism, time_call
from relightbench.utils.parallel import create_progress_bar, map_with_prefetch
from relightbench.utils.resources import get_cpu_count

_TIMED_CASE_COUNT = 5
_BATCH_PIXEL_COUNT = 2**18


@dataclass(frozen=True)
class PredictionSummary:
    """What was observed while predicting.

    Attributes:
        cost: `Result.cost`; empty if the cases were not timed.
        is_upsampled: Whether any output was resized to the size of its input.
        clamped_fraction: The largest fraction of an output that lay far outside its range.
    """

    cost: dict[str, Any]
    is_upsampled: bool
    clamped_fraction: float


@dataclass(frozen=True)
class _DecodedCase:
    case: Case
    source: images.DecodedImage
    arrays: dict[str, NDArray[Any]]  # H x W x C, by role

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.arrays.values()]

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the input."""
        return self.source.pixels.shape[0], self.source.pixels.shape[1]


_Batch = Sequence[_DecodedCase]


class Predictor:
    """Predicts so that a case's output depends on neither order, batch nor interruption.

    The model's device and modes, and the state of the random generators, are restored afterwards.

    Args:
        model: The method.
        device: Where it runs.
        seed: With the name of a case, the seed of all generators for that case.
        keeps_metadata: Whether outputs get the ICC profile and alpha channel of their inputs.
        keeps_memory_format: Whether to leave the weights' layout as it is. A conversion can
            reallocate them, which would detach them from a training run's EMA and CUDA graph.
    """

    def __init__(
        self,
        model: Baseline,
        device: torch.device,
        *,
        seed: int = 0,
        keeps_metadata: bool = False,
        keeps_memory_format: bool = False,
    ) -> None:
        self._model = model
        self._adapter = model if isinstance(model, ModelAdapter) else None
        self._device = device
        self._seed = seed
        self._keeps_metadata = keeps_metadata
        self._memory_format = torch.preserve_format if keeps_memory_format else model.memory_format
        self._generators = GlobalGenerators(device)
        self._is_stochastic = False
        self._is_warm = False

    def write_predictions(
        self,
        cases: Sequence[Case],
        directory: Path,
        *,
        timed: bool = True,
        counted: bool = True,
        progress: bool = False,
        journal: Journal | None = None,
    ) -> PredictionSummary:
        """Write a PNG file for each case, or for an estimator `results.csv`.

        Args:
            cases: The cases, with the inputs that the model needs.
            directory: Where to write.
            timed: Whether to run the first cases alone, after a warm-up, and time them. For the
                other cases, reading, the model and writing overlap.
            counted: Whether to also count parameters, FLOPs and memory.
            progress: Whether to show a progress bar.
            journal: Records each batch. Batches that it already holds are not predicted again.

        Raises:
            ModelError: The model raised an exception.
            RelightbenchError: An input is unreadable, or an output is not finite.
        """
        journal = journal or Journal()
        worker_count = get_cpu_count()
        timed_count = _TIMED_CASE_COUNT if timed else 0
        records: list[BatchRecord] = []
        writes = deque[Future[None]]()
        is_upsampled = False
        self._is_warm = not timed
        with (
            enable_determinism(),
            self._generators.preserve_states(),
            torch.no_grad(),
            use_full_precision(self._device),
            self._adapter.use_for_inference(self._device)
            if self._adapter
            else use_for_inference([self._model], self._device, self._memory_format),
            ThreadPoolExecutor(worker_count) as pool,
            create_progress_bar("Predicting" if progress else None, len(cases)) as progress_bar,
        ):
            decoded = map_with_prefetch(self._decode_case, cases[timed_count:], pool, worker_count)
            timed_batches = [[item] for item in pool.map(self._decode_case, cases[:timed_count])]
            batches = itertools.chain(_drain(timed_batches), self._group_batches(decoded))
            for index, batch in enumerate(batches):
                is_timed = index < timed_count
                record = self._find_finished(batch, directory, journal)
                if record is None:
                    record, outputs = self._predict_batch(batch, is_timed, counted and index == 0)
                    journal.append_record(record)
                    for item, pixels in zip(batch, outputs, strict=False):
                        writes.append(pool.submit(self._write_image, directory, item, pixels))
                while len(writes) > (0 if is_timed else worker_count):
                    writes.popleft().result()
                records.append(record)
                size = batch[0].size
                is_upsampled |= geometry.get_working_size(self._model, size) != size
                progress_bar.update(len(batch))
            for write in writes:
                write.result()
        if self._model.task.estimates_light:
            _write_estimates(directory, records)
        clamped_fraction = max(record.clamped_fraction for record in records)
        return PredictionSummary(_summarise_cost(records), is_upsampled, clamped_fraction)

    def _decode_case(self, case: Case) -> _DecodedCase:
        assert case.input
        source = case.input.decode()
        arrays: dict[str, NDArray[Any]] = {"source": source.pixels}
        if case.guide and self._model.task.has_guide:
            arrays["guide"] = case.guide.read()
        if case.depth and self._model.settings.depth:
            arrays["depth"] = case.depth.read()[..., None]
        return _DecodedCase(case, source, arrays)

    def _group_batches(self, decoded: Iterable[_DecodedCase]) -> Iterator[_Batch]:
        pixel_count = _BATCH_PIXEL_COUNT if self._model.supports_batches else 0
        for shapes, group in itertools.groupby(decoded, lambda item: item.shapes):
            height, width, _ = shapes[0]
            yield from itertools.batched(group, max(1, pixel_count // (height * width)))

    def _find_finished(
        self, batch: _Batch, directory: Path, journal: Journal
    ) -> BatchRecord | None:
        """Return the record of a batch that an earlier process predicted and wrote completely."""
        record = journal.find_record([item.case.name for item in batch])
        if record is None:
            return None
        paths = [directory / f"{name}.png" for name in record.names if not record.estimates]
        if not all(path.exists() and images.is_complete_png(path.read_bytes()) for path in paths):
            return None
        if journal.needs_verification:
            if self._predict_batch(batch)[0].checksum != record.checksum:
                raise RelightbenchError(
                    f"{directory} holds other predictions, of an interrupted run; choose another "
                    "--out, or add --overwrite"
                )
            journal.needs_verification = False
        return record

    def _predict_batch(
        self, batch: _Batch, is_timed: bool = False, is_counted: bool = False
    ) -> tuple[BatchRecord, Sequence[images.Pixels]]:
        """Return the record of `batch`, and its output images if the task has any."""
        cost = self._warm_up(batch[:1], is_counted and is_timed)
        outputs, seconds = self._run_seeded(batch, is_timed)
        names = [item.case.name for item in batch]
        if not outputs.sum().isfinite():
            raise RelightbenchError(
                f"the model's output for {format_truncated_list(names)} is not finite"
            )
        estimates_light = self._model.task.estimates_light
        array = outputs.numpy() if estimates_light else _quantise_images(outputs)
        if is_timed:
            cost["size"] = list(reversed(batch[0].size))
            cost["hardware"] = profiling.get_hardware_name(self._device)
        record = BatchRecord(
            names=names,
            checksum=zlib.crc32(array),
            estimates=array.tolist() if estimates_light else None,
            clamped_fraction=self._adapter.clamped_fraction if self._adapter else 0.0,
            seconds=seconds,
            cost=cost or None,
        )
        return record, [] if estimates_light else list(array)

    def _warm_up(self, batch: _Batch, is_counted: bool) -> dict[str, Any]:
        """Run the model once before the first prediction, and count its costs if asked."""
        was_warm = self._is_warm
        self._is_warm = True
        if was_warm and not is_counted:
            return {}
        self._generators.set_seed(0)  # for weights that a model initialises in its first call
        inputs = self._stack_inputs(batch)
        # An adapter's first call may run its model twice, and so cannot be the counted one.
        if not was_warm and (self._adapter or not is_counted):
            self._run_model(batch, inputs)
        return self._count_costs(batch, inputs) if is_counted else {}

    def _count_costs(self, batch: _Batch, inputs: dict[str, Tensor]) -> dict[str, Any]:
        model = self._model
        profile = profiling.profile_forward(lambda: self._run_model(batch, inputs))
        if not self._adapter:  # Papers count all parameters of a method, used or not.
            profile = replace(
                profile,
                parameter_count=sum(parameter.numel() for parameter in model.parameters()),
                weight_bytes=profiling.count_bytes([*model.parameters(), *model.buffers()]),
            )
        elif not (self._adapter.networks or profile.parameter_count or profile.flops):
            # The function computes outside torch, where nothing can be counted.
            return {"parameters": None, "flops": None, "peak_bytes": None}
        working_size = geometry.get_working_size(model, batch[0].size)
        activation_bytes = profile.activation_bytes
        return {
            "parameters": profile.parameter_count,
            "flops": profile.flops,
            "flops_size": list(reversed(geometry.get_padded_size(model, working_size))),
            "peak_bytes": activation_bytes and activation_bytes + profile.weight_bytes,
        }

    def _run_seeded(self, batch: _Batch, is_timed: bool) -> tuple[Tensor, float | None]:
        """Run a whole batch at once, unless the model draws random numbers."""
        if len(batch) > 1 and self._is_stochastic:
            return torch.cat([self._run_seeded([item], False)[0] for item in batch]), None
        inputs = self._stack_inputs(batch)
        self._generators.set_seed(derive_case_seed(self._seed, batch[0].case.name))
        if is_timed:
            return time_call(lambda: self._run_model(batch, inputs), self._device)
        if len(batch) == 1:
            return self._run_model(batch, inputs), None
        fingerprint = self._generators.get_fingerprint()
        outputs = self._run_model(batch, inputs)
        self._is_stochastic = self._generators.get_fingerprint() != fingerprint
        return self._run_seeded(batch, False) if self._is_stochastic else (outputs, None)

    def _stack_inputs(self, batch: _Batch) -> dict[str, Tensor]:
        """Return N x C x H x W floats from 0 to 1 on the device, by role."""
        inputs = {}
        # On a CPU, converting while stacking saves a copy. Other devices receive bytes.
        dtype = np.float32 if self._device.type == "cpu" else None
        for role in batch[0].arrays:
            array = np.stack([item.arrays[role] for item in batch], dtype=dtype)
            stacked = torch.from_numpy(array).to(self._device)
            is_depth = role == "depth"
            inputs[role] = (
                stacked.permute(0, 3, 1, 2) if is_depth else convert_pixels_to_float(stacked)
            )
        return inputs

    def _run_model(self, batch: _Batch, inputs: dict[str, Tensor]) -> Tensor:
        model = self._model
        source = inputs["source"]
        if self._adapter:
            self._adapter.set_cases([item.case for item in batch])
        height, width = geometry.get_working_size(model, batch[0].size)
        subject = f"the model failed on {batch[0].case.name}, at {width} x {height}"
        with explain_model_errors(subject, gives_advice=True):
            if model.task.estimates_light:
                assert isinstance(model, Estimator)
                return geometry.estimate_batch(model, source)
            assert isinstance(model, Relighter)
            return geometry.relight_batch(model, source, inputs.get("guide"), inputs.get("depth"))

    def _write_image(self, directory: Path, item: _DecodedCase, pixels: images.Pixels) -> None:
        source = item.source
        if self._keeps_metadata:
            content = images.encode_png(
                pixels, source.mark, alpha=source.alpha, icc_profile=source.icc_profile
            )
        else:
            content = images.encode_png(pixels, source.mark)
        storage.write_file(directory / f"{item.case.name}.png", content)


def _summarise_cost(records: Sequence[BatchRecord]) -> dict[str, Any]:
    seconds = [record.seconds for record in records if record.seconds is not None]
    return (records[0].cost or {}) | {"seconds": median(seconds)} if seconds else {}


def _drain[T](items: list[T]) -> Iterator[T]:
    """Yield and remove each item, so that its memory is freed after use."""
    while items:
        yield items.pop(0)


def _quantise_images(outputs: Tensor) -> NDArray[np.uint8]:
    """Convert N x 3 x H x W floats to contiguous N x H x W x 3 bytes."""
    count, _, height, width = outputs.shape
    levels = outputs.new_empty(count, height, width, 3, dtype=torch.uint8)
    # On a CPU, bands of rows stay in the cache, and a large photo needs no second float copy.
    row_count = max(1, _BATCH_PIXEL_COUNT // (count * width)) if outputs.is_cpu else height
    bands = outputs.permute(0, 2, 3, 1).split(row_count, 1)
    for band, target in zip(bands, levels.split(row_count, 1), strict=True):
        target.copy_(band.float().clamp(0, 1).mul_(255).round_())
    return levels.cpu().numpy()


def _write_estimates(directory: Path, records: Sequence[BatchRecord]) -> None:
    rows = [
        row for record in records for row in zip(record.names, record.estimates or (), strict=True)
    ]
    lighting = require_estimated_lighting(find_benchmark(track=2).lighting)
    storage.write_file(directory / "results.csv", lighting.format_estimates(rows))


def write_readme(
    directory: Path, name: str, seconds: float, device: torch.device, extra_data: bool | None
) -> None:
    """Write the `readme.txt` that the challenge requires of a submission.

    Args:
        directory: The submission.
        name: The method's name.
        seconds: The time for one image.
        device: Where the model ran.
        extra_data: Whether it was trained on other data, or None if that is unknown.
    """
    storage.write_file(
        directory / "readme.txt",
        f"runtime per image [s] : {seconds:.4g}\n"
        f"CPU[1] / GPU[0] : {int(device.type == 'cpu')}\n"
        "Extra Data [1] / No Extra Data [0] : "
        f"{'unknown' if extra_data is None else int(extra_data)}\n"
        f"Other description : {' '.join(name.split())}, run by relightbench\n",
    )
