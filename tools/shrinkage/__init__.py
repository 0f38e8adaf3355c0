"""Training of the shrinkage networks."""
