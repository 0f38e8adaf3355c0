"""Many files: finding the inputs, planning the outputs, and running locally or on a cluster."""
