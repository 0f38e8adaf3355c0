"""Formats that store arrays of measurements: FITS, MRC, NIfTI and NumPy."""
