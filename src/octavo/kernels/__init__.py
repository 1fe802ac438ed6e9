"""The kernels. Each op has a file of its name in `reference`, `cpu` and `cuda`.

Read the one in `reference` first: it defines the op in plain PyTorch. `octavo.ops` chooses among them.
"""
