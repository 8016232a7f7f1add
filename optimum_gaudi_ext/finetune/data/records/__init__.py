"""From a record's columns to a text, a prompt with its completion, or a chat."""
