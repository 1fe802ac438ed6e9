"""The parts of `octavo.validate`, which measures what a recipe does to a model before any training."""
