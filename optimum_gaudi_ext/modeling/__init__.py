"""What we change in a model. Nothing here knows a trainer."""

from optimum_gaudi_ext.runtime.imports import import_transformers

# Before any module of this package gets to import torch or Transformers unguarded.
import_transformers()
