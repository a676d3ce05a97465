"""Reasoning about indices: one normal form, with bounds and proofs."""

from tensorsched.arith.analyzer import Analyzer
from tensorsched.arith.facts import Facts
from tensorsched.arith.form import ONE, ZERO, Form
