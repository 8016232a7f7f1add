"""Checkpoints that are whole or absent, and from which a run goes on exactly."""

from optimum_gaudi_ext.runtime.imports import import_transformers

# Before any module of this package gets to import torch or Transformers unguarded.
import_transformers()
