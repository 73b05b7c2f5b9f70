"""Remedies: ways to get the right answer, fast, where a direct cuBLAS call would not.

Each remedy amends one shared `Recipe`, and `Panels` turns the recipe into steps. So remedies
compose, an operand that needs two of them is still copied once, and one limit covers all scratch.
"""
