"""The exits of a closed saga that needs an operator: `acknowledge`, `resume` and `recover`."""
