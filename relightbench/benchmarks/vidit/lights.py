"""VIDIT's lights, eight directions by five colour temperatures, and the error of an estimate."""

import math
import re
from typing import Any, NamedTuple

DIRECTIONS = ("N", "NE", "E", "SE", "S", "SW", "W", "NW")
KELVINS = (2500, 3500, 4500, 5500, 6500)
_LABEL_PATTERN = "[2-6]500_[NESW]{1,2}"


def convert_temperature_to_kelvin(temperature: Any) -> Any:
    """Convert a number, array or tensor from the challenge's scale: 0 at 2500 K, 1 at 6500 K."""
    return KELVINS[0] + (KELVINS[-1] - KELVINS[0]) * temperature


def convert_class_to_kelvin(class_index: Any) -> Any:
    """Convert a temperature class from 0 to 4, which may be fractional, to kelvin."""
    return convert_temperature_to_kelvin(class_index / (len(KELVINS) - 1))


class Light(NamedTuple):
    """A light of VIDIT, or an estimate, which may lie between the classes.

    Attributes:
        angle: Degrees clockwise from N. N is beyond the scene, and E is at the image's right.
        kelvin: The colour temperature.
    """

    angle: float
    kelvin: float

    @classmethod
    def named(cls, direction: str, kelvin: float) -> "Light":
        """Return the light from the compass point `direction`, such as "NE"."""
        return cls(45 * DIRECTIONS.index(direction.upper()), kelvin)

    @property
    def temperature(self) -> float:
        """The temperature on the challenge's scale: 0 at 2500 K and 1 at 6500 K."""
        return (self.kelvin - KELVINS[0]) / (KELVINS[-1] - KELVINS[0])

    @property
    def direction_class(self) -> int:
        """The index of the nearest of `DIRECTIONS`."""
        return math.floor(self.angle / 45 + 0.5) % 8

    @property
    def temperature_class(self) -> int:
        """The index of the nearest of `KELVINS`."""
        return min(4, max(0, math.floor(self.temperature * 4 + 0.5)))

    @property
    def direction(self) -> str:
        """The nearest compass point."""
        return DIRECTIONS[self.direction_class]

    @property
    def name(self) -> str:
        """The nearest class as VIDIT's file names spell it, such as 4500_E."""
        return f"{KELVINS[self.temperature_class]}_{self.direction}"

    def mirrored(self) -> "Light":
        """Return the light of the same image flipped horizontally."""
        return Light(-self.angle % 360, self.kelvin)


LIGHTS = tuple(Light.named(direction, kelvin) for kelvin in KELVINS for direction in DIRECTIONS)
LIGHTS_BY_NAME = {light.name: light for light in LIGHTS}
TRACK1_SOURCE = Light.named("N", 6500)
TRACK1_TARGET = Light.named("E", 4500)


def strip_labels(text: str) -> str:
    """Return `text` with names such as Image239_4500_E cut to Image239."""
    return re.sub(f"_{_LABEL_PATTERN}", "", text, flags=re.IGNORECASE)


def parse_labelled_name(stem: str) -> tuple[str, Light] | None:
    """Return the scene and light of a name such as Image239_4500_E, or None for another name."""
    match = re.fullmatch(f"(.+)_({_LABEL_PATTERN})", stem, re.IGNORECASE)
    light = LIGHTS_BY_NAME.get(match[2].upper()) if match else None
    return (match[1], light) if match and light else None


def compute_light_errors(estimate: Light, truth: Light) -> dict[str, float]:
    """Return track 2's losses and accuracies for one image."""
    difference = abs(estimate.angle % 360 - truth.angle % 360)
    angle_loss = (min(difference, 360 - difference) / 180) ** 2
    temperature_loss = (estimate.temperature - truth.temperature) ** 2
    return {
        "loss": angle_loss + temperature_loss,
        "angle_loss": angle_loss,
        "temperature_loss": temperature_loss,
        # Equation 2 of the challenge report, under which the opposite direction has no error.
        "printed_loss": math.sqrt((difference % 180 / 180) ** 2 + temperature_loss),
        "angle_accuracy": float(estimate.direction_class == truth.direction_class),
        "temperature_accuracy": float(estimate.temperature_class == truth.temperature_class),
    }
