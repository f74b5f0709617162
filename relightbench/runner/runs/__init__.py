"""What a run stores: its config, directory, weights, checkpoints and provenance."""
