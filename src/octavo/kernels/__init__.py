"""Each op has a file of its name in `reference`, `cpu` and `cuda`. `octavo.ops` chooses among them."""
