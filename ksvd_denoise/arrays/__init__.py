"""Array utilities: axes, volumes, no-data masks, dtypes, colour and filters. Imports no numba."""
