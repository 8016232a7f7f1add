"""Makes the loss of a step the same however the step is cut, compiled or wrapped."""
