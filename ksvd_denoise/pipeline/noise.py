"""The noise of a file, with one model for each series: estimated, or read from JSON."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple, Self

from ksvd_denoise.errors import InputError, wrap_file_errors
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.plane import Scaling
from ksvd_denoise.noise.estimation import determine_noise_model
from ksvd_denoise.noise.model import NoiseModel
from ksvd_denoise.noise.sensor import estimate_sensor_noise
from ksvd_denoise.options import Channels, Crop
from ksvd_denoise.pipeline.mosaics import convert_noise_regions
from ksvd_denoise.pipeline.orientation import orient_regions
from ksvd_denoise.pipeline.streams import open_input
from ksvd_denoise.pipeline.task import FileOptions
from ksvd_denoise.pipeline.volumes import InputFile
from ksvd_denoise.restoration.compression import apply_compression_bound

MAX_JSON_BYTES = 16 * 2**20
_NON_WHITESPACE = re.compile(r"\S")


class Units(NamedTuple):
    """What the stored values of a series mean. None is unknown, as in a model of an array."""

    pixel_type: str | None  # The name of the dtype, or "camera raw" for a sensor's own units
    white_level: int | None  # 0 if the header declares none
    scaling: Scaling | None

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """Return the units in a line of `noise --json`, or raise `InputError`."""
        scaling = record.get("scaling")
        if scaling is not None:
            is_pair = isinstance(scaling, list) and len(scaling) == 2
            if not (
                is_pair
                and all(isinstance(value, int | float) and abs(value) < 1e300 for value in scaling)
            ):
                raise InputError(f"invalid noise model: scaling is {scaling}, expected 2 numbers")
            scaling = Scaling(*scaling)
        return cls(record.get("pixel_type"), record.get("white_level"), scaling)

    def convert_model(self, model: NoiseModel, target: Units) -> NoiseModel:
        """Return `model`, which is in these units, in those of `target`, or raise `InputError`."""
        for name, own, other in zip(("pixel type", "white level"), self, target, strict=False):
            if own not in (other, None):
                raise InputError(
                    f"{name} is {other or None}, but that of noise_from is {own or None}"
                )
        if not (self.scaling and target.scaling) or self.scaling == target.scaling:
            return model
        slope = self.scaling.slope / target.scaling.slope
        if not 0 < slope < math.inf:
            raise InputError(
                f"slope is {target.scaling[0]:g}, but that of noise_from is {self.scaling[0]:g}"
            )
        offset = (self.scaling.intercept - target.scaling.intercept) / target.scaling.slope
        return replace(
            model.scale_noise(slope),
            levels=slope * model.levels + offset,
            limits=slope * model.limits + offset,
            black_level=slope * model.black_level + offset,
            gain=slope * model.gain,
        )


class FileNoise(NamedTuple):
    """The noise model of each series of a file, and the units that each is in."""

    models: Sequence[NoiseModel]
    units: Sequence[Units]

    def get_models(self, reader: ImageReader) -> list[NoiseModel]:
        """Return a model for each series of `reader`, or raise `InputError` if they differ."""
        targets = _get_series_units(reader)
        if len(self.models) not in (1, len(targets)):
            raise InputError(
                f"image has {len(targets)} series, but noise_from has {len(self.models)}"
            )
        return list(map(Units.convert_model, cycle(self.units), cycle(self.models), targets))


def estimate_file_noise(
    path: Path, options: FileOptions, channels: Channels | None, regions: Sequence[Crop] = ()
) -> FileNoise:
    """Estimate the noise of each series of the image at `path`, as denoising would."""
    with open_input(path, options.max_pixels, options.nodata) as reader:
        if sensor := reader.read_sensor():
            reject_sensor_regions(regions)
            return FileNoise([estimate_sensor_noise(sensor.intensity)], _get_series_units(reader))
        source, regions = InputFile(reader), orient_regions(regions, reader)
        channels, tables = source.get_channels(channels), reader.get_quantization_tables()
        models = []
        for series in source.create_series("all"):
            planes = series.sample_volume.read_sample_planes()
            rectangles = convert_noise_regions(regions) if series.info.is_mosaic else regions
            model = determine_noise_model(planes, channels, rectangles)
            models.append(apply_compression_bound(model, planes[0], tables, channels))
        return FileNoise(models, _get_series_units(reader))


def reject_sensor_regions(regions: Sequence[Crop]) -> None:
    """Raise `InputError` if there are `regions`, which a sensor's noise is not measured in."""
    if regions:
        raise InputError(f"noise_region={regions[0]} does not apply to camera raw")


def load_file_noise(path: Path, options: FileOptions, channels: Channels | None) -> FileNoise:
    """Return the noise that `noise --json` wrote to `path`, or estimate it if that is an image."""
    with wrap_file_errors(path):
        if not (path.is_file() and _is_json(path)):
            return estimate_file_noise(path, options, channels)
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise InputError(
                f"too large for a noise model: {size} bytes, the limit is {MAX_JSON_BYTES}"
            )
        content = path.read_bytes()
        try:
            records = _parse_records(content.decode(json.detect_encoding(content))) or [{}]
        except (ValueError, RecursionError) as error:
            raise InputError(f"invalid noise model: {error}") from error
        if (n_inputs := len({str(record.get("input")) for record in records})) > 1:
            raise InputError(f"holds the noise models of {n_inputs} input files, expected one")
        return FileNoise(list(map(_parse_model, records)), list(map(Units.from_dict, records)))


def _is_json(path: Path) -> bool:
    """Return whether the file is named .json, or starts with a JSON object or array."""
    if path.suffix.lower() == ".json":
        return True
    with path.open("rb") as stream:
        start = stream.read(64)
    return start.decode(json.detect_encoding(start), "replace").lstrip().startswith(("{", "["))


def _parse_records(text: str) -> list[dict[str, Any]]:
    """Return the JSON objects of `text`, which are concatenated or in arrays."""
    records, decoder, end = [], json.JSONDecoder(), 0
    while start := _NON_WHITESPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        items = value if value and isinstance(value, list) else [value]
        records += [item if isinstance(item, dict) else {} for item in items]
    return records


def _parse_model(record: dict[str, Any]) -> NoiseModel:
    """Return the model in `record`, or raise `InputError` if no image can have such noise."""
    model = NoiseModel.from_dict(record)
    # No sample type has 2⁶⁴ steps between 0 and its largest value.
    sigma, magnitude = max(model.sigmas.max(), model.sigma), abs(model.levels).max()
    if sigma / 2.0**64 > max(magnitude, 1):
        raise InputError(f"invalid noise model: sigma is {sigma:g} for levels up to {magnitude:g}")
    return model


def _get_series_units(reader: ImageReader) -> list[Units]:
    """Return the units of each series of `reader`."""
    infos = [reader.plane_infos[indices[0]] for indices in reader.get_series()]
    pixel_type = "camera raw" if reader.format == "raw" else None
    return [
        Units(pixel_type or info.dtype.name, info.white_level or 0, info.scaling) for info in infos
    ]
