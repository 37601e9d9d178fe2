"""The command line. Each command imports its work only when it runs, so `--help` is quick."""
