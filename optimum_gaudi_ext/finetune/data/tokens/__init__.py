"""From records to sequences of tokens, in which each token is marked as learnt or not."""
