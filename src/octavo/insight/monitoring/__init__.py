"""The parts of `octavo.Monitor`, which tells where a run's time goes and whether its numbers are healthy."""
