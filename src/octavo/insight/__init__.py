"""Tools that tell whether low precision is safe, where a step's time goes, and what a run will cost."""
