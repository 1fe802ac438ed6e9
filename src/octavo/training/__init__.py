"""The ready-made trainer behind `octavo train`. Nothing here is public API."""
