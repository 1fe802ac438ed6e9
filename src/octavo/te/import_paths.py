"""Makes Transformer Engine's import paths work with `octavo.te` in the place of `transformer_engine`."""

import sys
from types import ModuleType
from typing import Any


def register(package: ModuleType, modules: dict[str, ModuleType | dict[str, Any]]) -> None:
    """Put a module, or a new one with these names, at each path. Then make `pytorch` the package's alias."""
    root = package.__name__
    for path, contents in modules.items():
        parent, _, name = (full := f"{root}.{path}").rpartition(".")
        module = sys.modules[full] = contents if isinstance(contents, ModuleType) else ModuleType(full)
        vars(module).update(contents if isinstance(contents, dict) else {})
        setattr(sys.modules[parent], name, module)
    # Without these entries, Python would run each file again under its second name.
    for full, module in list(sys.modules.items()):
        if full == root or full.startswith(root + "."):
            sys.modules[f"{root}.pytorch{full.removeprefix(root)}"] = module
    vars(package)["pytorch"] = package
