"""The stages of a restoration. Each maps a `StageInput` and an `Estimate` to a new `Estimate`."""
