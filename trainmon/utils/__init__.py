"""This package holds helpers for text, name patterns and files, which import nothing of trainmon's."""
