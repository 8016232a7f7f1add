"""Process groups, sequence parallelism, gradient averaging and parameter groups."""

from optimum_gaudi_ext.runtime.imports import import_transformers

# Before any module of this package gets to import torch unguarded.
import_transformers()
