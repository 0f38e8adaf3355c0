"""TIFF, with ImageJ and OME stacks.

Planes are read and written in the file's own page order, each page with its own tags. So ImageJ's
description, OME's XML and tifffile's shape stay valid without being rebuilt.
"""

from ksvd_denoise.io.formats.tiff.reader import Reader
from ksvd_denoise.io.formats.tiff.writer import Writer

__all__ = ["Reader", "Writer"]
