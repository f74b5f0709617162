"""Metrics that torchmetrics and torch-fidelity compute. Importing a module imports torch."""
