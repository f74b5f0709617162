"""Learning-rate schedules, which map a stage's progress from 0 to 1 to a factor."""

from relightbench.runner.api import Schedule


def create_halving_schedule(halving_count: int) -> Schedule:
    """Return a schedule that halves the learning rate `halving_count` times, evenly spaced."""
    return lambda progress: 0.5 ** int(progress * (halving_count + 1))


def create_exponential_schedule(final_factor: float) -> Schedule:
    """Return a schedule that decays exponentially from 1 to `final_factor`."""
    return lambda progress: final_factor**progress
