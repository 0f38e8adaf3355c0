"""The shrinkage network and the stage that applies it."""
