"""One file for each pattern. Every module here is imported, and registers itself with `@pattern`."""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
