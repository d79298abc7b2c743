"""The ways to apply an operator."""
