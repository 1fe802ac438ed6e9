"""The package imports each name at its first use."""

import pytest

import octavo
from tests.support.checks import run_python


def test_every_public_name_works_after_a_bare_import():
    run_python("""
import octavo, sys, types
assert "torch" not in sys.modules and set(octavo.__all__) <= set(dir(octavo))
octavo.convert, octavo.tune, octavo.nn.Linear, octavo.optim.AdamW
assert "rich" not in sys.modules
from octavo import *
modules = {name for name in octavo.__all__ if isinstance(globals()[name], types.ModuleType)}
assert modules == {"integrations", "nn", "optim"}
""")


def test_a_name_may_be_first_used_inside_compiled_code():
    run_python("""
import octavo, torch
def project(x):
    return octavo.nn.functional.softmax(x)
x = torch.randn(4, 32)
torch.testing.assert_close(torch.compile(project, backend="aot_eager", fullgraph=True)(x), project(x))
""")


def test_threads_may_first_use_different_names_at_once():
    run_python("""
import octavo, sys, torch
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(len(octavo.__all__)) as pool:
    list(pool.map(lambda name: getattr(octavo, name), octavo.__all__))
""")


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'covnert'"):
        _ = octavo.covnert


def test_an_import_after_torch_registers_the_ops_that_exported_programs_need():
    run_python("""
import torch, octavo
assert any(name.startswith("octavo::linear") for name in torch._C._dispatch_get_all_op_names())
""")
