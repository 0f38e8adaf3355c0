"""`denoise_file`: everything that the command does to one file."""

import os
from pathlib import Path
from typing import Any

from ksvd_denoise.errors import OptionError
from ksvd_denoise.io.registry import DEFAULT_MAX_PIXELS
from ksvd_denoise.options import DenoiseOptions
from ksvd_denoise.pipeline.denoise_job import DenoiseJob
from ksvd_denoise.pipeline.destinations import (
    check_collisions,
    check_crop_destinations,
    check_outputs,
)
from ksvd_denoise.pipeline.job import run_job
from ksvd_denoise.pipeline.records import add_version
from ksvd_denoise.pipeline.task import AuxiliaryFiles, FileOptions, FileTask
from ksvd_denoise.progress import Progress, ignore_progress

type PathLike = str | os.PathLike[str]


def denoise_file(
    source: PathLike,
    destination: PathLike,
    *,
    overwrite: bool = False,
    format: str | None = None,
    quality: int | None = None,
    nodata: float | None = None,
    max_pixels: int = DEFAULT_MAX_PIXELS,
    preserve_times: bool = False,
    noise_from: PathLike | None = None,
    reference: PathLike | None = None,
    comparison: PathLike | None = None,
    residual: PathLike | None = None,
    save_dictionary: PathLike | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> dict[str, Any]:
    """Denoise an image file exactly as the command does, keeping its metadata.

    Stacks are read and written a few planes at a time. The result appears complete or not at all.

    Parameters
    ----------
    source : path
        An image in any supported format, camera raw included.
    destination : path
        The file to write. Its extension selects the format.
    overwrite : bool
        Replace existing outputs, as `--force` does. This allows `destination` to be `source`.
    format : str, optional
        The extension of the format to write, for a `destination` that has no image extension.
    quality : int, optional
        The quality, from 1 to 100, of a JPEG, AVIF, JPEG XL or WebP result.
    nodata : float, optional
        A value that marks missing pixels, in addition to any that the file declares.
    max_pixels : int
        Reject an image whose planes have more pixels.
    preserve_times : bool
        Give the result the modification time of `source`.
    noise_from : path, optional
        Take the noise from this image, or from this output of `ksvd-denoise noise --json`.
    reference : path, optional
        A clean image to compute PSNR and SSIM against.
    comparison : path, optional
        Draw the input, the result and the removed noise to this file.
    residual : path, optional
        Write the input minus the result to this file, as float32 in the input's physical units.
    save_dictionary : path, optional
        Save the dictionary that was used to this .npz, .mat or .npy file.
    progress : callable, optional
        Called with the fraction of the work that is done.
    **options
        The options of `denoise`, except `channel_axis`, which the file determines. `crop` and
        `noise_region` refer to the image as it is displayed, after any EXIF rotation.

    Returns
    -------
    dict
        The fields of the command's `--json` line, such as "sigma", "hot_pixels", "dictionary_used"
        and "seconds", and with `reference` also "input_psnr", "psnr" and "ssim". Passing its
        "options" to this function repeats the run.

    Raises
    ------
    InputError
        If an option is invalid, or a file cannot be read, used or written. `destination` is
        then unchanged.
    """
    denoise_options = DenoiseOptions(**options)
    file_options = FileOptions(
        overwrite=overwrite,
        format=format,
        quality=quality,
        nodata=nodata,
        max_pixels=max_pixels,
        preserve_times=preserve_times,
    )
    files = AuxiliaryFiles(
        noise_from=_convert_path(noise_from),
        comparison=_convert_path(comparison),
        residual=_convert_path(residual),
        save_dictionary=_convert_path(save_dictionary),
    )
    files.check_noise_source(denoise_options)
    if os.fspath(destination).endswith(("/", os.sep)):
        raise OptionError(f"destination must be a file, got the directory '{destination}'")
    destination = Path(destination)
    task = FileTask(
        Path(source),
        destination,
        file_options.select_format(destination),
        file_options,
        _convert_path(reference),
    )
    auxiliary_inputs = files.list_inputs(denoise_options)
    check_collisions([task], auxiliary_inputs)
    check_crop_destinations([task], denoise_options.crop)
    check_outputs([task], auxiliary_inputs, files.outputs)
    job = DenoiseJob.from_options(denoise_options, files, file_options)
    return add_version(run_job(job, task, progress))


def _convert_path(path: PathLike | None) -> Path | None:
    """Return an optional `path` as a `Path`."""
    return None if path is None else Path(path)
