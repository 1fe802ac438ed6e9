"""What `octavo bench` runs."""
