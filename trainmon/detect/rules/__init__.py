"""This package holds the rules that check one rank's steps. docs/rules.md gives the formula of each rule."""
