"""Builds `report.html`, a single page that needs no network and runs no script."""
