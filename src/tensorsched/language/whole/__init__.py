"""Typed tensor kernels, whose operations take whole tensors and become graphs of `te.compute`.

`values` has what users hold, `operations` their functions, `recording` the list of what a kernel did, and
`lowering` makes one function of that list. `eager` carries each operation out at once instead.
"""
