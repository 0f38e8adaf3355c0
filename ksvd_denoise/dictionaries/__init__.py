"""The `Dictionary` value, the built-in dictionaries, and training on images."""
