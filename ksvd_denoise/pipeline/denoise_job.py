"""The job that denoises one file: open, fit, run and write."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ksvd_denoise.arrays.dtypes import resolve_dtype
from ksvd_denoise.arrays.stack import Stack
from ksvd_denoise.arrays.volume import Volume
from ksvd_denoise.errors import InputError, wrap_file_errors
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.dictionaries import save_dictionary
from ksvd_denoise.io.plane import PlaneInfo, Scaling
from ksvd_denoise.io.registry import FORMATS
from ksvd_denoise.options import DenoiseOptions, DictionaryLike
from ksvd_denoise.pipeline import mosaics
from ksvd_denoise.pipeline.denoise_outputs import DenoiseOutputs
from ksvd_denoise.pipeline.fitted_image import FittedImage, FittedSeries
from ksvd_denoise.pipeline.noise import FileNoise, load_file_noise, reject_sensor_regions
from ksvd_denoise.pipeline.orientation import orient_options
from ksvd_denoise.pipeline.result import get_result_format
from ksvd_denoise.pipeline.task import AuxiliaryFiles, FileOptions, FileTask, Record
from ksvd_denoise.pipeline.units import ValueConversion, plan_conversion
from ksvd_denoise.pipeline.volumes import FileVolume, InputFile
from ksvd_denoise.progress import Progress, split_progress
from ksvd_denoise.restoration.denoise_operation import (
    DenoiseOperation,
    get_fill_policy,
    split_fit_progress,
)
from ksvd_denoise.restoration.dictionary_lookup import load_if_path
from ksvd_denoise.restoration.quantization import needs_float_output
from ksvd_denoise.restoration.raw import RawOperation

_FLOAT_NOTE = "written as float32, because integers are too coarse for so few photons"
_SCALING_NOTE = "written as {2} with the stored values mapped to {0:.6g} * value {1:+.6g}"
_DITHER_NOTE = "dithered, because integers are too coarse for so few photons; TIFF holds float32"


@dataclass(frozen=True)
class DenoiseJob:
    """Denoises every plane of a file, with one noise model and dictionary for each series."""

    options: DenoiseOptions
    files: AuxiliaryFiles
    dictionary: DictionaryLike | None  # That of `options`, loaded if it is a file
    noise: FileNoise | None

    @classmethod
    def from_options(
        cls, options: DenoiseOptions, files: AuxiliaryFiles, file_options: FileOptions
    ) -> Self:
        """Return the job, with the dictionary and `files.noise_from` read once for all tasks."""
        dictionary, path = load_if_path(options.dictionary), files.noise_from
        noise = load_file_noise(path, file_options, options.channels) if path else None
        return cls(options, files, dictionary, noise)

    def __call__(self, task: FileTask, reader: ImageReader, progress: Progress) -> Record:
        """Write the result of `task` and any auxiliary outputs, and return the statistics."""
        fit_progress, run_progress = split_fit_progress(self.options, progress)
        image = self.fit_image(task, reader, fit_progress)
        with ExitStack() as resources:
            outputs = DenoiseOutputs(
                task, image.source, self.files, image.crop, image.conversions, resources
            )
            image.denoise_planes(outputs.write_pixels, run_progress)
            # Before the result is committed, so that a failure here leaves the destination intact
            fields = outputs.finish()
            if path := self.files.save_dictionary:
                dictionary = image.statistics[0].choice.dictionary
                with wrap_file_errors(path):
                    save_dictionary(dictionary, path, overwrite=task.options.overwrite)
        return image.describe_planes(range(reader.n_planes), task.options) | fields

    def fit_image(self, task: FileTask, reader: ImageReader, progress: Progress) -> FittedImage:
        """Check the options against `reader`, and fit each of its series for `task`."""
        source, format = InputFile(reader), get_result_format(task, reader)
        self._check_input(source)
        options = orient_options(replace(self.options, dictionary=self.dictionary), reader)
        fitted = self._fit_series(source, options, format, progress)
        conversions, note = self._select_conversions(reader, format, fitted)
        return FittedImage(
            self.options, self.files, source, options.crop, fitted, conversions, note
        )

    def _check_input(self, source: InputFile) -> None:
        """Raise `InputError` if an option does not apply to this file."""
        if self.files.save_dictionary and (n_series := len(source.reader.get_series())) > 1:
            raise InputError(
                f"save_dictionary needs one series, but the image has {n_series} series"
            )
        source.check_axis(self.options.along)
        if source.sensor:
            reject_sensor_regions(self.options.noise_region)
            for name in "save_dictionary", "residual":
                if getattr(self.files, name):
                    raise InputError(f"{name} does not apply to camera raw")

    def _fit_series(
        self, source: InputFile, options: DenoiseOptions, format: str, progress: Progress
    ) -> list[FittedSeries]:
        """Return the operation for each series. The mosaic of a sensor is one series."""
        reader, sensor = source.reader, source.sensor
        options = replace(options, channels=source.get_channels(options.channels))

        def plan_series_conversion(
            info: PlaneInfo, planes: Sequence[Stack], sigma: float
        ) -> ValueConversion:
            """Return the conversion to the requested dtype, given sample `planes`."""
            dtype = None if options.dtype is None else resolve_dtype(options.dtype, info.dtype)
            return plan_conversion(reader, info, format, dtype, planes, sigma)

        if self.noise:
            models = self.noise.get_models(reader)
            series_options = [replace(options, noise=model) for model in models]
        else:
            series_options = [options] * len(reader.get_series())
        if sensor:
            mosaic = FileVolume(Volume.from_array(sensor.intensity, None), np.zeros((1, 1), int))
            conversion = plan_series_conversion(reader.plane_infos[0], (), 0)
            return [FittedSeries(RawOperation.fit(sensor, series_options[0]), [mosaic], conversion)]

        fitted = []
        all_series = list(
            zip(source.create_series(get_fill_policy(options)), series_options, strict=True)
        )
        for (series, options), series_progress in split_progress(all_series, progress):
            options = mosaics.adapt_options(options) if series.info.is_mosaic else options
            planes = series.sample_volume.read_sample_planes()
            tables = reader.get_quantization_tables()
            operation = DenoiseOperation.fit(planes, options, series_progress, tables)
            needs_float = (
                planes[0].values.dtype.kind != "f"
                and options.strength > 0
                and not operation.has_only_compression_error
                and needs_float_output(planes, operation.noise)
            )
            conversion = plan_series_conversion(
                series.info, planes, float(operation.noise.sigmas.max())
            )
            fitted.append(FittedSeries(operation, series.volumes, conversion, needs_float))
        return fitted

    def _select_conversions(
        self, reader: ImageReader, format: str, fitted: Sequence[FittedSeries]
    ) -> tuple[list[ValueConversion], str | None]:
        """Return the conversion of each plane, and any note on the choice of its dtype or units."""
        conversions: dict[int, ValueConversion] = {}
        faint_indices, note = [], None
        for series, indices in zip(fitted, reader.get_series(), strict=True):
            conversions |= dict.fromkeys(indices, series.conversion)
            if series.conversion.scaling != Scaling():
                note = _SCALING_NOTE.format(*series.conversion.scaling, series.conversion.dtype)
            elif series.needs_float and self.options.dtype is None:
                faint_indices.append(indices[0])
        if faint_indices and "float32" not in FORMATS[format].dtypes:
            note = _DITHER_NOTE
        elif faint_indices:
            note, data_sets = _FLOAT_NOTE, set(map(reader.get_data_set_index, faint_indices))
            has_one_dtype = not format == reader.format == "fits"  # Each HDU has its own.
            for index, info in enumerate(reader.plane_infos):
                if has_one_dtype or reader.get_data_set_index(index) in data_sets:
                    conversions[index] = plan_conversion(reader, info, format, np.dtype("float32"))
        return [conversions[index] for index in range(reader.n_planes)], note
