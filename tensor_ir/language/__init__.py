"""The program language: text in, checked stages out. Nothing here evaluates the user's text."""
