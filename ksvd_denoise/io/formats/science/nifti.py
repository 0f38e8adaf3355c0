"""NIfTI 1 and 2, whose header nibabel interprets. Values are the stored ones, before scaling."""

from typing import Any, BinaryIO

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageWriter
from ksvd_denoise.io.formats.science.arrays import ArrayReader, write_array
from ksvd_denoise.io.plane import Plane, PlaneInfo, Scaling
from ksvd_denoise.options import Crop

_AXES = "ZTCQQ"  # The axes after the columns and rows, fastest-varying first.


class Reader(ArrayReader):
    """Reads a single-file NIfTI.

    Attributes
    ----------
    header : nibabel.Nifti1Header
        The parsed header.
    plane_axes : list of int
        The two spatial axes of the columns and rows of a plane.
    """

    def __init__(self, stream: BinaryIO) -> None:
        header_bytes = stream.read(Nifti2Header.sizeof_hdr)
        header_class: Any = Nifti2Header if header_bytes[4:7] == b"n+2" else Nifti1Header
        # nibabel's checks would modify the header and log that they did.
        self.header = header_class(header_bytes[: header_class.sizeof_hdr], check=False)
        if len(shape := self.header.get_data_shape()) < 2:
            raise InputError(f"expected an array of at least 2 dimensions, got shape {shape}")
        # The only slice of a sagittal or coronal volume is contiguous too, so it is one plane.
        slice_axis = shape.index(1) if len(shape) > 2 and 1 in shape[:2] and shape[2] > 1 else 2
        self.plane_axes = [axis for axis in range(3) if axis != slice_axis]
        width, height = (shape[axis] for axis in self.plane_axes)
        stack_shape = [*shape[slice_axis : slice_axis + 1], *shape[3:]]
        slope, intercept = self.header.get_slope_inter()
        scaling = Scaling(slope or 1, intercept or 0)
        data_offset = max(self.header.get_data_offset(), header_class.single_vox_offset)
        info = PlaneInfo(height, width, self.header.get_data_dtype(), n_channels=1, scaling=scaling)
        axes = _AXES[: len(stack_shape)]
        super().__init__("nifti", stream, data_offset, info, axes[::-1], stack_shape[::-1])


class Writer(ImageWriter):
    """Writes a single-file NIfTI, with the template's header and extensions if it is a NIfTI."""

    def _encode_plane(self, index: int, plane: Plane) -> None:
        """Append the pixels of `plane`, after the header if it is the first."""
        if index == 0:
            self._stored_dtype = self._write_header(plane.get_info()).get_data_dtype()
        write_array(self._stream, plane.pixels, self._stored_dtype)

    def _write_header(self, info: PlaneInfo) -> Any:
        """Write and return the header for planes described by `info`, and seek to the data."""
        template = self._template
        if isinstance(template, Reader):
            header, data_offset = template.header.copy(), template.data_offset
            header["dim"][1:][template.plane_axes] = info.width, info.height
            if header.get_slope_inter()[0]:
                header.set_slope_inter(*template.plane_infos[0].scaling)
            if template.crop:
                _shift_origin(header, template.plane_axes, template.crop)
            template.copy_to(self._stream, 0, data_offset)  # Includes the extensions.
        else:
            axes = template.get_stack_axes() if template else {}
            stack_shape = [axes.get("Z", 1), axes["T"]] if "T" in axes else axes.values()
            fits_nifti1 = max(stack_shape, default=1) < 2**15
            header_class: Any = Nifti1Header if fits_nifti1 else Nifti2Header
            header, data_offset = header_class(), header_class.single_vox_offset
            header.set_data_shape((info.width, info.height, *stack_shape))
            self._stream.write(bytes(data_offset))
        header.set_data_dtype(info.dtype)
        header.set_data_offset(data_offset)
        self._stream.seek(0)
        self._stream.write(header.binaryblock)
        self._stream.seek(data_offset)
        return header


def _shift_origin(header: Any, plane_axes: list[int], crop: Crop) -> None:
    """Update both affines in `header`, so that the voxels of `crop` keep their coordinates."""
    first_voxel = np.array([0, 0, 0, 1])
    first_voxel[plane_axes] = crop.left, crop.top
    if header["sform_code"]:
        for axis, row in zip("xyz", header.get_sform(), strict=False):
            header[f"srow_{axis}"][3] = row @ first_voxel
    if header["qform_code"]:
        header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # Some writers leave it at 0.
        for axis, row in zip("xyz", header.get_qform(), strict=False):
            header[f"qoffset_{axis}"] = row @ first_voxel
