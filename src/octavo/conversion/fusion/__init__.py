"""Implements `fuse=True` and `fuse_loss=True`, which replace norms, activations, attention and the loss.

A module is fused only after a probe: its own code and the fused op run on made-up inputs and must agree. A
guard then records what that code depends on, and the module is probed again if any of it changes. Start with
`fusion_plan.py`, which chooses the modules, and `module.py`, the base of all fused modules.
"""
