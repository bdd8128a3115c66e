"""A spec's sections. The docstring under a field is that key's entry in the manual.

A last paragraph "Default: ..." stands in for the field's own default, where other keys decide it.
"""
