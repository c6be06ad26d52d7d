"""The rules that judge one rank's steps. docs/rules.md gives each one's formula."""
