"""The model behind `octavo.plan`, which estimates memory, time and dollars from a model's configuration."""
