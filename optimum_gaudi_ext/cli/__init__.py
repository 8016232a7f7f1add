"""The `gaudi-ext` command, one file per subcommand."""
