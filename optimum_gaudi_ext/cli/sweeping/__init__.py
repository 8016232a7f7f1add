"""The parts of `gaudi-ext sweep`. None imports torch or the SDK: the cards belong to the trials."""
