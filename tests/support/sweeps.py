"""Sweeps, of which `make test` runs a few cases and `make test-all` runs all."""

import itertools

import pytest


def sweep(cases, usual):
    """Parameters for `cases`, which are marked `exhaustive` unless they are in `usual`."""
    cases = list(cases)
    assert set(usual) <= set(cases), f"not in the sweep: {set(usual) - set(cases)}"
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case],
            marks=() if case in usual else pytest.mark.exhaustive,
        )
        for case in cases
    ]


def recipes_on_archs(recipes, archs, usual):
    """Parametrises `recipe` and `target` over simulated architectures and the real GPU.

    `usual` maps an architecture to the recipes that `make test` simulates on it.
    """
    pairs = [(recipe, arch) for arch, chosen in usual.items() for recipe in chosen]
    real = [pytest.param(recipe, "gpu", marks=pytest.mark.gpu) for recipe in recipes]
    return pytest.mark.parametrize(
        ("recipe", "target"), [*sweep(itertools.product(recipes, archs), pairs), *real]
    )
