"""The undisturbed run."""

import training

training.train(*training.build())
