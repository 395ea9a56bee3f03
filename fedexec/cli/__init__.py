"""The `fedexec` command, one subcommand a file."""
