"""The `gaudi-ext` command, one file per subcommand."""

REHEARSAL_VARIABLE = "GAUDI_REHEARSAL"  # Tells the processes that a rehearsed program starts.
