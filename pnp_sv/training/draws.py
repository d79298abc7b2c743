"""Random draws that the simulators of training data share."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from numpy.random import Generator

Option = TypeVar("Option")


def log_uniform(rng: Generator, low: float, high: float) -> float:
    """A random number between ``low`` and ``high`` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def choose(rng: Generator, probabilities: Mapping[Option, float]) -> Option:
    """One of the keys, each drawn with the probability that it maps to."""
    return list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]
