"""From one file to another: open the input, fit an operation, run it, and write the result."""
