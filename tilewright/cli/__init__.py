"""The `tilewright` command.

`main` and `service_commands` declare the commands and their options, and import the module that does
a command's work only when it runs, so that `--help` is quick. `inputs` reads workloads and targets, and
`reports` writes results for people.
"""
