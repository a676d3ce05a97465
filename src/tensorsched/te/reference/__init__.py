"""The meaning of a tensor graph, worked out in NumPy. It shares no code with lowering, so it can judge it."""

from tensorsched.te.reference.elements import converted, from_stored, stored_as, to_stored
from tensorsched.te.reference.expressions import Evaluator, OutOfRange, Value
from tensorsched.te.reference.graph import Result, array_shape, bind_sizes, evaluate
