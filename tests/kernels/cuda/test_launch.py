"""`Launcher` against Triton's public launcher, with a driver that only records."""

import os

import pytest
import triton

from octavo.kernels.cuda.launch import TESTED_TRITONS
from tests.support.checks import run_python

pytestmark = pytest.mark.skipif(
    ".".join(triton.__version__.split(".")[:2]) not in TESTED_TRITONS,
    reason="this Triton launches for itself",
)


def check(*names):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    calls = "; ".join(f"{name}()" for name in ("use_recording_driver", *names))
    run_python(f"from tests.support.recorded_launches import *; {calls}", env=environment)


def test_a_direct_launch_passes_what_triton_would_and_a_new_specialisation_goes_through_triton():
    check("direct_launches_equal_tritons")


def test_an_untested_triton_and_a_profiler_get_the_public_launcher():
    check("an_untested_triton_launches_for_itself", "profilers_see_every_launch")


def test_the_masked_variant_is_compiled_with_the_aligned_one_and_kept_apart_from_it():
    check("the_alternative_is_compiled_with_each_specialisation")
