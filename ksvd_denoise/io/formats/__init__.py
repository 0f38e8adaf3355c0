"""One module per image format, each with a `Reader` and, unless it is read-only, a `Writer`."""
